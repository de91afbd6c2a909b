"""`mmvp-local`: this project's variant of MMVP, on windowed motion matrices."""

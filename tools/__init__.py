"""Scripts for working on fastvp."""

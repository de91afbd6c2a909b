"""The types and protocols that a family's Triton, C++ and PyTorch implementations share."""

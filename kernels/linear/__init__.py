"""The matrix product of the linear family, with the epilogues that cuBLAS lacks."""

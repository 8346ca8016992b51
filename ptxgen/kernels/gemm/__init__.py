"""The GEMM: one kernel for every pair of operands, which the catalogue has under several names."""

"""Vectorised CPU kernels, compiled by LLVM from the same thread functions as CUDA kernels."""

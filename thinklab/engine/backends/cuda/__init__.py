"""The tuned back end: bfloat16, cuBLAS and our own kernels, through CuPy."""

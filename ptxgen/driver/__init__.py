"""The ctypes binding of the CUDA driver."""

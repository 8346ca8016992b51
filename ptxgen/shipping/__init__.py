"""Kernels as files: PTX with its manifest, cubins and C headers, and the build file that lists them."""

"""The kernel library. `docs/kernels.md` gives each kernel's arguments and grid."""

from ptxgen.kernels.cast_nvfp4 import dequantize_nvfp4, quantize_nvfp4, tensor_scale_nvfp4
from ptxgen.kernels.gemm import gemm_nvfp4

__all__ = ["CATALOGUE", "dequantize_nvfp4", "gemm_nvfp4", "quantize_nvfp4", "tensor_scale_nvfp4"]

CATALOGUE = {kernel.name: kernel for kernel in (dequantize_nvfp4, gemm_nvfp4, quantize_nvfp4, tensor_scale_nvfp4)}

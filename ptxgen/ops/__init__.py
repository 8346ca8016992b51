"""Operations on arrays. Each builds the kernel for its device and runs that PTX."""

from ptxgen.ops.cast import dequantize, quantize
from ptxgen.ops.linear import matmul
from ptxgen.ops.tensor import QuantizedTensor

__all__ = ["QuantizedTensor", "dequantize", "matmul", "quantize"]

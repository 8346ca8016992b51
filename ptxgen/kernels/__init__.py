"""The kernel library. `docs/kernels.md` gives each kernel's arguments and grid."""

from ptxgen.builder.kernel import Kernel
from ptxgen.kernels.attention.append import paged_append
from ptxgen.kernels.attention.decode import attention_decode
from ptxgen.kernels.attention.dense import fmha_decode, fmha_prefill
from ptxgen.kernels.attention.hopper import attention_prefill_wgmma
from ptxgen.kernels.attention.prefill import attention_prefill
from ptxgen.kernels.cast.dequantize import dequantize, dequantizer, relayout_scales
from ptxgen.kernels.cast.quantize import absmax, quantize, quantizer
from ptxgen.kernels.gemm.kernel import (
    ffn,
    gemm_bf16,
    gemm_f16,
    gemm_fp8,
    gemm_int8,
    gemm_mxfp4,
    gemm_mxfp8,
    gemm_nvfp4,
    gemm_w4a16,
    gemv_nvfp4,
)
from ptxgen.kernels.gemv.kernel import gemv
from ptxgen.kernels.llm.drawing import sample_rows
from ptxgen.kernels.llm.elementwise import elementwise
from ptxgen.kernels.llm.embedding import embedding
from ptxgen.kernels.llm.norm import rmsnorm
from ptxgen.kernels.llm.rope import rope_cache
from ptxgen.kernels.llm.sampling import argmax, argmax_split, sample
from ptxgen.kernels.llm.swiglu import swiglu
from ptxgen.kernels.moe.routing import moe_route
from ptxgen.kernels.moe.rows import moe_combine, moe_gather

__all__ = [
    "CATALOGUE",
    "absmax",
    "argmax",
    "argmax_split",
    "attention_decode",
    "attention_prefill",
    "attention_prefill_wgmma",
    "dequantize",
    "dequantize_nvfp4",
    "elementwise",
    "embedding",
    "ffn",
    "fmha_decode",
    "fmha_prefill",
    "gemm_bf16",
    "gemm_f16",
    "gemm_fp8",
    "gemm_int8",
    "gemm_mxfp4",
    "gemm_mxfp8",
    "gemm_nvfp4",
    "gemm_w4a16",
    "gemv",
    "gemv_nvfp4",
    "moe_combine",
    "moe_gather",
    "moe_route",
    "paged_append",
    "per_token_cast",
    "quantize",
    "quantize_nvfp4",
    "relayout_scales",
    "rmsnorm",
    "rope_cache",
    "sample",
    "sample_rows",
    "swiglu",
]

quantize_nvfp4 = quantizer("quantize_nvfp4", "Quantise to packed e2m1, with interleaved e4m3 scales.", "nvfp4")
per_token_cast = quantizer(
    "per_token_cast",
    "Quantise each row in groups, as DeepSeek's TileKernels does.",
    "e4m3,granularity=128,recipe=tilekernels",
)
dequantize_nvfp4 = dequantizer("dequantize_nvfp4", "Restore NVFP4, with interleaved scales, to floats.", "nvfp4")

CATALOGUE: dict[str, Kernel] = {name: globals()[name] for name in __all__ if name != "CATALOGUE"}

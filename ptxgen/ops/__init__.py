"""Operations on arrays. Each builds the kernel for its device and runs that PTX."""

import contextlib
import importlib
import sys

from ptxgen.ops import tracing
from ptxgen.ops.cast import dequantize, quantize
from ptxgen.ops.llm.attention import fmha_decode, fmha_prefill
from ptxgen.ops.llm.paged import paged_append, paged_attention
from ptxgen.ops.llm.pointwise import elementwise
from ptxgen.ops.llm.rotary import rope_cache, rope_decode
from ptxgen.ops.llm.rows import embedding, rmsnorm, swiglu
from ptxgen.ops.llm.sampling import argmax, sample
from ptxgen.ops.mixture.layer import moe
from ptxgen.ops.product.grouped import grouped_matmul
from ptxgen.ops.product.linear import ffn, matmul
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.ops.tile_casts import per_block_cast, per_channel_cast, per_token_cast

__all__ = [
    "QuantizedTensor",
    "argmax",
    "dequantize",
    "elementwise",
    "embedding",
    "ffn",
    "fmha_decode",
    "fmha_prefill",
    "grouped_matmul",
    "matmul",
    "moe",
    "paged_append",
    "paged_attention",
    "per_block_cast",
    "per_channel_cast",
    "per_token_cast",
    "quantize",
    "register_with_torch",
    "register_with_transformers",
    "rmsnorm",
    "rope_cache",
    "rope_decode",
    "sample",
    "swiglu",
]


def register_with_torch() -> None:
    """Define `torch.ops.ptxgen`, and let `torch.load` read quantised tensors.

    Both have been done already if torch was imported before this package, or has traced one of its operations.
    """
    tracing.register()


def register_with_transformers() -> None:
    """Make `attn_implementation="ptxgen"` work. It does already if torch and `transformers` were imported first."""
    importlib.import_module("ptxgen.ops.llm.for_transformers")


if "torch" in sys.modules:
    register_with_torch()
    if "transformers" in sys.modules:
        with contextlib.suppress(ImportError):  # An old release lacks the interface, and must not break this import.
            register_with_transformers()

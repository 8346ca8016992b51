"""The scoreboard's dense products. A shape is M x N x K, and the large ones are square or Qwen3-8B's layers."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional

from ptxgen import ops
from ptxgen.diagnostics.scoreboard.cases import Call, Case, Contest, Maker, Side, restored, size_text

_BF16 = [
    *[(8192, 8192, 8192), (4096, 4096, 4096), (2048, 6144, 4096), (2048, 4096, 12288), (2048, 2048, 1024)],
    *[(512, 4096, 4096), (128, 6144, 4096), (32, 24576, 4096), (1, 4096, 4096), (1, 24576, 4096)],
]
_EIGHT_BIT = [(8192, 8192, 8192), (4096, 7168, 4096), (128, 7168, 4096)]
_FOUR_BIT = [*((m, 24576, 4096) for m in (1, 16, 64, 256, 2048)), (1, 4096, 4096), (16, 4096, 4096), (1, 4096, 12288)]
_FFN = [(2048, 12288, 4096), (1, 12288, 4096)]
_INT4_GROUP = 128


def cases(small: bool) -> Iterator[Case]:
    tiny = [(32, 128, 256)]
    for shape in tiny if small else _BF16:
        yield Case(f"matmul bf16 {size_text(*shape)}", _bf16, shape)
    for shape in tiny if small else _EIGHT_BIT:
        for scheme in ("fp8", "fp8_token", "fp8_block", "int8"):
            yield Case(f"matmul {scheme} {size_text(*shape)}", _both_quantized, (scheme, *shape))
    for shape in tiny if small else [(4096, 4096, 4096)]:
        yield Case(f"matmul nvfp4 {size_text(*shape)}", _both_quantized, ("nvfp4", *shape))
    for shape in [(1, 128, 256)] if small else _FOUR_BIT:
        yield Case(f"matmul bf16 by nvfp4 {size_text(*shape)}", _weight_only, ("nvfp4", *shape))
    for shape in tiny if small else [(1, 24576, 4096), (256, 24576, 4096)]:
        yield Case(f"matmul bf16 by int4 {size_text(*shape)}", _weight_only, ("int4,granularity=128", *shape))
    for shape in tiny if small else _FFN:
        yield Case(f"ffn bf16 {size_text(*shape)}", _ffn, shape)


def _linear(x: torch.Tensor) -> Side:
    return lambda w: partial(functional.linear, x, w)


def _bf16(make: Maker, m: int, n: int, k: int) -> Contest:
    x = make.normal(m, k)
    return Contest(
        inputs=make.copies(2 * n * k, lambda: make.normal(n, k)),
        ours=lambda w: partial(ops.matmul, x, w),
        peers={"cuBLAS": _linear(x)},
        reference=lambda w: x.float() @ w.float().T,
        nbytes=2 * (m * k + n * k + m * n),
        operations=2 * m * n * k,
    )


def _both_quantized(make: Maker, scheme: str, m: int, n: int, k: int) -> Contest:
    """The peer multiplies the very same codes and scales, and like us adds its partial sums in f32."""
    x, value_bytes = make.normal(m, k), 9 / 16 if scheme == "nvfp4" else 1
    rows = cache(lambda: ops.quantize(x, "e4m3,granularity=128" if scheme == "fp8_block" else scheme))

    def by_torch(w: torch.Tensor) -> Call:
        a, b = rows(), ops.quantize(w, scheme)
        if scheme == "int8":
            return partial(torch._int_mm, a.data, b.data.T)
        return partial(torch._scaled_mm, *_scaled_mm_arguments(scheme, a, b), out_dtype=torch.bfloat16)

    peers = {"torch._int_mm, to s32" if scheme == "int8" else "torch._scaled_mm": by_torch}
    return Contest(
        inputs=make.copies(n * k * value_bytes, lambda: make.normal(n, k)),
        ours=lambda w: partial(ops.matmul, rows(), ops.quantize(w, scheme)),
        peers=peers | ({"cuBLAS bf16": _linear(x)} if scheme == "nvfp4" else {}),
        reference=lambda w: restored(rows()) @ restored(ops.quantize(w, scheme)).T,
        nbytes=(m * k + n * k) * value_bytes + 2 * m * n,
        operations=2 * m * n * k,
    )


def _scaled_mm_arguments(scheme: str, a: ops.QuantizedTensor, b: ops.QuantizedTensor) -> tuple[Any, ...]:
    """The operands and scales of `a @ b.T`, in the shapes and strides by which torch tells one scaling from another."""
    a_scales, b_scales = a.stored_scales, b.stored_scales
    if scheme == "nvfp4":
        return a.data.view(torch.float4_e2m1fn_x2), b.data.view(torch.float4_e2m1fn_x2).T, a_scales, b_scales
    if scheme == "fp8":
        return a.data, b.data.T, a_scales.reshape(()), b_scales.reshape(())
    if scheme == "fp8_token":
        return a.data, b.data.T, a_scales, b_scales.reshape(1, -1)
    return a.data, b.data.T, a_scales.T.contiguous().T, b_scales.T


def _weight_only(make: Maker, scheme: str, m: int, n: int, k: int) -> Contest:
    x, weight_bytes = make.normal(m, k), n * k * (9 / 16 if scheme == "nvfp4" else 1 / 2 + 4 / _INT4_GROUP)

    def tinygemm(_: torch.Tensor) -> Call:
        codes = torch.randint(256, (n, k // 2), device=make.device, dtype=torch.uint8)
        packed, scales_and_zeros = torch._convert_weight_to_int4pack(codes, 8), make.normal(k // _INT4_GROUP, n, 2)
        return partial(torch._weight_int4pack_mm, x, packed, _INT4_GROUP, scales_and_zeros)

    return Contest(
        inputs=make.copies(weight_bytes, lambda: make.normal(n, k)),
        ours=lambda w: partial(ops.matmul, x, ops.quantize(w, scheme)),
        peers={"cuBLAS bf16": _linear(x), "tinygemm int4": tinygemm},
        reference=lambda w: x.float() @ restored(ops.quantize(w, scheme)).T,
        nbytes=weight_bytes + 2 * m * (n + k),
        operations=2 * m * n * k,
    )


def gated_layer(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    """A SwiGLU feed-forward layer in plain torch."""
    return (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T


def _ffn(make: Maker, m: int, n: int, k: int) -> Contest:
    x, scale = make.normal(m, k), k**-0.5
    return Contest(
        inputs=[(make.normal(n, k, scale=scale), make.normal(n, k, scale=scale), make.normal(k, n))],
        ours=lambda weights: partial(ops.ffn, x, *weights),
        peers={"Inductor": lambda weights: partial(make.compiled(gated_layer), x, *weights)},
        reference=lambda weights: gated_layer(*map(restored, (x, *weights))),
        nbytes=6 * n * k + 4 * m * k,
        operations=6 * m * n * k,
    )

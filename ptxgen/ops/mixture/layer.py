"""`ops.moe`, and its operator for torch."""

from __future__ import annotations

from typing import Any, Literal

from ptxgen.kernels.activations import Activation
from ptxgen.ops import tracing
from ptxgen.ops.mixture.running import Experts, Routing, run_moe
from ptxgen.ops.replays import replayed
from ptxgen.ops.results import Wanted
from ptxgen.ops.tracing import DType, Tensor, is_traced, torch_op
from ptxgen.runtime.device import Device


@replayed
def moe(
    x: Any,
    gate: Any,
    up: Any,
    down: Any,
    *,
    logits: Any = None,
    top_k: int | None = None,
    normalize: bool = True,
    experts: Any = None,
    weights: Any = None,
    gate_bias: Any = None,
    up_bias: Any = None,
    down_bias: Any = None,
    activation: Activation | Literal["gpt_oss"] = "silu",
    limit: float = 7.0,
    residual: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    device: Device | str | None = None,
) -> Any:
    """A mixture of experts: for each row of `x`, the weighted sum of `ffn` by each of its chosen experts.

    Nothing is read back from the device, so the call can be captured in a graph. Give the routing either as `logits`
    and `top_k`, or as `experts` and `weights`.

    Args:
        x: `[..., width]` of bf16 or f16. The result has its shape and, unless `out_dtype` says otherwise, its type.
        gate: `[experts, hidden, width]`, of x's type or quantised; see `QuantizedTensor.stack`.
        up: The same, and in the same scheme.
        down: `[experts, width, hidden]`.
        logits: The router's, `[..., experts]`. A row takes the `top_k` largest, and of equals the first.
        top_k: From 1 to 32.
        normalize: Whether the weights are the softmax of the chosen logits, or their part of the softmax of all.
        experts: The chosen experts, `[..., top_k]` of integers. An index equal to their number chooses none.
        weights: Their weights, `[..., top_k]` of floats.
        gate_bias: `[experts, hidden]`, added to the product before the activation.
        up_bias: The same for `up`.
        down_bias: `[experts, width]`, added before the weighting.
        activation: One of `matmul`'s, for `activation(gate) * up`. "gpt_oss" is `gate * sigmoid(1.702 * gate) *
            (up + 1)`, once `gate` is clamped to at most `limit`, and `up` to within `limit` of zero.
        limit: For "gpt_oss" alone.
        residual: Added to the result.
    """
    stacks = Experts(gate, up, down, gate_bias, up_bias, down_bias, activation, limit)
    routing, wanted = Routing(logits, top_k, normalize, experts, weights), Wanted(out_dtype, out=out)
    if not is_traced(x):
        return run_moe(x, stacks, routing, residual, wanted, device)
    operands = *tracing.parts(gate), *tracing.parts(up), *tracing.parts(down)
    dtype = tracing.torch_dtype(wanted.dtype_or(x.dtype))
    return tracing.into(out, tracing.trace("moe", device, x, *operands, *stacks[3:], *routing, residual, dtype))


@torch_op("moe", lambda x, out_dtype, **_: x.new_empty(x.shape, dtype=out_dtype))
def _operator(
    x: Tensor,
    gate: list[Tensor],
    gate_scheme: str,
    up: list[Tensor],
    up_scheme: str,
    down: list[Tensor],
    down_scheme: str,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    limit: float,
    logits: Tensor | None,
    top_k: int | None,
    normalize: bool,
    experts: Tensor | None,
    weights: Tensor | None,
    residual: Tensor | None,
    out_dtype: DType,
    on: str | None = None,
) -> Tensor:
    gate, up, down = (
        tracing.from_parts(*operand, on) for operand in [(gate, gate_scheme), (up, up_scheme), (down, down_scheme)]
    )
    stacks = Experts(gate, up, down, gate_bias, up_bias, down_bias, activation, limit)
    return run_moe(x, stacks, Routing(logits, top_k, normalize, experts, weights), residual, Wanted(out_dtype), on)

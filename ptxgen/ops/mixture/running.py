"""From the arguments of a mixture of experts to its launches.

With many tokens, their rows are sorted by expert for the grouped GEMM. With few they stay where they are, and a GEMV
multiplies each pair of a token and an expert, so that only the chosen experts are read.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.errors import InputError, unknown
from ptxgen.formats.dtypes import float_name
from ptxgen.isa.types import f32
from ptxgen.kernels.activations import ACTIVATIONS, silu
from ptxgen.kernels.gemv.launches import indexed_launch
from ptxgen.kernels.launch import Launch
from ptxgen.kernels.llm.limits import require_number
from ptxgen.kernels.moe import launches
from ptxgen.kernels.moe.launches import Mixture
from ptxgen.kernels.product import Product
from ptxgen.ops.call import U32, Call, Given
from ptxgen.ops.launching import chip_of
from ptxgen.ops.llm.pointwise import run_elementwise
from ptxgen.ops.product.dispatch import Epilogue, run_matmul
from ptxgen.ops.results import Wanted
from ptxgen.runtime.device import Device

GPT_OSS, _GPT_OSS_SLOPE = "gpt_oss", 1.702


class Experts(NamedTuple):
    """The experts' weights and activation, as `ops.moe` takes them."""

    gate: Any
    up: Any
    down: Any
    gate_bias: Any
    up_bias: Any
    down_bias: Any
    activation: str
    limit: float


class Routing(NamedTuple):
    """The routing, as `ops.moe` takes it."""

    logits: Any
    top_k: Any
    normalize: bool
    experts: Any
    weights: Any


class _Layer(NamedTuple):
    """A product of each pair's row by its expert. `repeat` pairs share a row of its input, unless they are sorted."""

    w: Given
    bias: Given | None
    repeat: int
    up: Given | None = None
    activation: Any = "none"


def run_moe(
    x: Any, experts: Experts, routing: Routing, residual: Any, wanted: Wanted, device: Device | str | None
) -> Any:
    x = (call := Call("x", x, device)).first
    (*outer, width), dtype = x.with_axes("...", "width"), x.half
    stacks = _stacks(call, experts)
    count = stacks["gate"].shape[0]
    scores, ids, top_k = _scores(call, routing, tuple(outer), count)
    if residual is not None and (residual := call.given("residual", residual)).shape != x.shape:
        raise InputError(f"residual must be {x.shape}, as x is; not {residual.shape}.")
    out_dtype, layers = float_name(wanted.dtype_or(x.dtype), "out_dtype"), _layers(stacks, experts.activation, top_k)
    mixture = Mixture(math.prod(outer), width, count, top_k, sort=True)
    if gemvs := _gemvs(call, mixture, layers):
        mixture = Mixture(mixture.tokens, width, count, top_k, sort=False)
    with call:
        result = call.output(x.shape, out_dtype, wanted.out, over=[x, residual])
        if not mixture.tokens:
            return call.give(result)
        routed, rows = _route(call, mixture, scores, ids, bool(routing.normalize)), x.buffers()[0]
        if mixture.sort:
            source, rows = rows, call.empty((mixture.pairs, width), dtype)
            call.run(launches.gather(mixture, dtype), out=rows, x=source, **routed)

        def multiply(number: int, rows: Any) -> Any:
            layer = layers[number]
            out = call.empty((mixture.pairs, layer.w.shape[1]), dtype)
            if gemvs:
                arrays = {"a": rows, "b": layer.w, "up": layer.up, "bias": layer.bias, "index": routed["choices"]}
                call.run(gemvs[number], out=out, **arrays)
                return out
            bias, up = (each and each.value for each in (layer.bias, layer.up))
            epilogue = Epilogue(bias, layer.activation, up=up, offsets=routed["offsets"])
            return run_matmul(rows, layer.w.value, epilogue, Wanted(out=out), device=call.device)

        hidden = multiply(0, rows)
        if not layers[0].up:
            operands = hidden, multiply(1, rows), float(experts.limit)
            run_elementwise(_gating(experts.activation), operands, Wanted(out=hidden), call.device)
        launch = launches.combine(mixture, dtype, out_dtype, residual.floats if residual else "none")
        call.run(launch, out=result, rows=multiply(-1, hidden), residual=residual, **routed)
        return call.give(result)


def _stacks(call: Call, experts: Experts) -> dict[str, Given]:
    """Check the experts' weights against x, and return by name those that are given."""
    x, gate = call.first, call.given("gate", experts.gate, quantized=True)
    (count, hidden, _), width = gate.with_axes("experts", "hidden", "width"), x.shape[-1]
    matrices = {"gate": (count, hidden, width), "up": (count, hidden, width), "down": (count, width, hidden)}
    found = {}
    for name, shape in (matrices | {f"{name}_bias": shape[:2] for name, shape in matrices.items()}).items():
        if (value := getattr(experts, name)) is None and name not in matrices:
            continue
        found[name] = given = gate if name == "gate" else call.given(name, value, quantized=name in matrices)
        if given.shape != shape:
            raise InputError(
                f"For rows of {width} and {count} experts of {hidden}, {name} must be {shape}, not {given.shape}."
            )
        if given.kind != x.kind and name in matrices and not given.scheme:
            raise InputError(f"{name} must be quantised, or of {x.dtype} as x is; not of {given.dtype}.")
    if gate.kind != found["up"].kind:
        raise InputError("The gate and the up weights must be of one type, or in one scheme.")
    if experts.activation not in (choices := [*ACTIVATIONS, GPT_OSS]):
        raise unknown("activation", experts.activation, choices)
    require_number("limit", experts.limit)
    return found


def _scores(call: Call, routing: Routing, outer: tuple[int, ...], count: int) -> tuple[Given, Given | None, Any]:
    """Check the routing. Returns the logits or the weights, the chosen experts if they are given, and top_k."""
    is_given = [each is not None for each in (routing.logits, routing.top_k, routing.experts, routing.weights)]
    if is_given == [True, True, False, False]:
        if (logits := call.given("logits", routing.logits)).shape != (*outer, count):
            raise InputError(f"logits must be {(*outer, count)}, one for each row and expert; not {logits.shape}.")
        return logits, None, routing.top_k
    if is_given != [False, False, True, True]:
        raise InputError("Give the routing as logits and top_k, or as experts and weights, and not both ways.")
    ids, weights = call.given("experts", routing.experts), call.given("weights", routing.weights)
    if not ids.shape or ids.shape[:-1] != outer or weights.shape != ids.shape:
        shape = ", ".join(map(str, (*outer, "top_k")))
        raise InputError(f"experts and weights must both be [{shape}], not {ids.shape} and {weights.shape}.")
    return weights, ids, ids.shape[-1]


def _layers(stacks: dict[str, Given], activation: str, top_k: int) -> list[_Layer]:
    """The products in order. The gate's and up's are one where a product's epilogue can do the gating."""
    gate, up = (_Layer(stacks[name], stacks.get(f"{name}_bias"), top_k) for name in ("gate", "up"))
    down = _Layer(stacks["down"], stacks.get("down_bias"), 1)
    return (
        [gate, up, down] if up.bias or activation == GPT_OSS else [gate._replace(up=up.w, activation=activation), down]
    )


def _gemvs(call: Call, mixture: Mixture, layers: list[_Layer]) -> list[Launch] | None:
    """The layers' launches as GEMVs, or None where the grouped GEMM is to be used.

    A GEMV reads an expert again for each token that chose it. With half as many pairs as experts, random choices make
    that 1.27 times the bytes of reading each once.
    """
    if mixture.tokens != 1 and not 0 < 2 * mixture.pairs <= mixture.experts:
        return None
    found, half = [], call.first.half
    for w, bias, repeat, up, activation in layers:
        strides = {
            f"{name}_scale_stride": q.value._scale_stride for name, q in [("b", w), ("up", up)] if q and q.scheme
        }
        product = Product(
            m=1,
            n=w.shape[1],
            depth=w.shape[2],
            batches=mixture.pairs,
            a=half,
            b=w.kind,
            out_dtype=half,
            bias=bias.kind if bias else "none",
            activation=activation,
            gated=up is not None,
            **strides,
        )
        if (launch := indexed_launch(product, chip_of(call.device), experts=mixture.experts, repeat=repeat)) is None:
            return None
        found.append(launch)
    return found


def _route(call: Call, mixture: Mixture, scores: Given, ids: Given | None, normalize: bool) -> dict[str, Any]:
    """Launch the routing, and return its buffers by the names that the kernels give them."""
    routed = {"choices": call.empty((mixture.pairs,), "s32"), "weights": call.empty((mixture.pairs,), "f32")}
    if mixture.sort:
        routed |= {"ranks": call.empty((mixture.pairs,), U32), "offsets": call.empty((mixture.experts,), U32)}
    numbers = ids and call.integers(ids, mixture.experts)
    launch = launches.route(mixture, scores.floats, f"u{8 * ids.dtype.itemsize}" if ids else "none", normalize)
    call.run(launch, scores=scores, ids=numbers, **routed)
    return routed


@cache
def _gating(activation: str) -> Callable[..., Reg[f32]]:
    """The function of a gate, an up value and the limit that an elementwise kernel applies."""

    def gpt_oss(k: Builder, gate: Reg[f32], up: Reg[f32], limit: Reg[f32]) -> Reg[f32]:
        gate, up = k.min(gate, limit, nan=True), k.max(k.min(up, limit, nan=True), -limit, nan=True)
        return silu(k, gate * _GPT_OSS_SLOPE) * k.fma(up, 1 / _GPT_OSS_SLOPE, 1 / _GPT_OSS_SLOPE)

    return gpt_oss if activation == GPT_OSS else lambda k, gate, up, _: ACTIVATIONS[activation](k, gate) * up

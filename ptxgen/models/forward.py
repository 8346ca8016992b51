"""The operations that take tokens through a model. One token makes five launches for each layer."""

from typing import Any, NamedTuple

import numpy as np

from ptxgen import ops
from ptxgen.checkpoints.activations import Activations
from ptxgen.isa.table import exists_on
from ptxgen.kernels.llm import drawing
from ptxgen.models.architecture import Architecture
from ptxgen.models.weights import Matrix, Norm, Weights
from ptxgen.ops.homes import ON_DEVICE
from ptxgen.ops.launching import Workspace, chip_of
from ptxgen.ops.llm.attending import Scoring
from ptxgen.ops.llm.attention import Extent, attend
from ptxgen.ops.llm.kv_cache import Stored
from ptxgen.ops.llm.sampling import Sampling, choose
from ptxgen.ops.product.dispatch import Epilogue, run_matmul
from ptxgen.ops.results import Wanted
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.runtime.array import Array
from ptxgen.runtime.device import Device
from ptxgen.tiles.atoms import MmaAtom

_BF16 = np.dtype("bfloat16")
SHORT = 64
"""The most tokens whose activations have lasting buffers, so that a graph of their pass holds none of its own."""
_COUNTERS_PER_SM = 32
"""Enough for any product, so that no captured step has to clear more."""


class _Rows(NamedTuple):
    """The activations of a pass, with a row for each token. Every layer reuses them."""

    x: Array
    qkv: Array
    q: Array
    attended: Array
    hidden: Array

    @classmethod
    def of(cls, sizes: Architecture, tokens: int, device: Device) -> "_Rows":
        queries, keys = sizes.heads * sizes.head, sizes.kv_heads * sizes.head
        widths = sizes.hidden, queries + 2 * keys, queries, queries, sizes.intermediate
        return cls(*(ON_DEVICE.empty(device, (tokens, width), _BF16) for width in widths))

    def first(self, tokens: int) -> "_Rows":
        return _Rows(*(rows.view(_BF16, (tokens, rows.shape[1])) for rows in self))


def cache_shape(architecture: Architecture, context: int) -> tuple[int, ...]:
    """Of a layer's keys, and of its values."""
    return architecture.kv_heads, context, architecture.head


class Forward:
    """A model's state on the device: its cache, the `position` of the next token, and the settings for `sampling`.

    A pass writes the `logits` of its last token, writes the token that it chooses to the start of `ids`, and advances
    `position`. So the next pass needs nothing from the host.
    """

    def __init__(
        self, architecture: Architecture, weights: Weights, context: int, device: Device, *, narrow_prefill: bool
    ) -> None:
        self._sizes, self._weights = architecture, weights
        self._target, self._as_calibrated = device.target, narrow_prefill
        self._narrows = narrow_prefill and exists_on(MmaAtom("m16n8k64.e2m1.4X.ue4m3").spelling, device.target)
        shape = 1, *cache_shape(architecture, context)
        self._caches = [(device.empty(shape, _BF16), device.empty(shape, _BF16)) for _ in weights.layers]
        self._frequencies = device.array(np.array(architecture.frequencies, np.float32))
        self._short, self._workspace = _Rows.of(architecture, min(SHORT, context), device), Workspace(device)
        self._workspace.holding(0, max(_COUNTERS_PER_SM * chip_of(device).sms, drawing.COUNTERS))
        self.position, self.ids = device.zeros(1, "u32"), device.zeros(SHORT, "s32")
        self.logits = device.empty((1, architecture.vocabulary), "f32")
        self.sampling = Sampling(*(device.zeros(1, dtype) for dtype in ("u64", "f32", "u32", "f32")))

    def _activations(self, weight: Matrix, norm: Norm | None, stated: Activations | None) -> Activations | None:
        """Return how a prompt's rows are quantised for a weight, or None if they stay bf16.

        The checkpoint's own way comes first, wherever the tensor cores take it.
        """
        if not isinstance(weight, QuantizedTensor):
            return None
        if stated and self._as_calibrated and stated.is_native(weight.scheme, weight.shape, self._target):
            return stated
        if not self._narrows or weight.scheme.layout != "interleaved":
            return None
        return Activations("nvfp4", norm.scale if norm else None) if weight.scheme.two_level else Activations("mxfp8")

    def _product(
        self, out: Array, x: Any, weight: Matrix, norm: Norm | None, stated: Activations | None, **more: Any
    ) -> None:
        """Write `x @ weight.T`, after a norm of x if one is given. `more` is the rest of the epilogue."""
        rows, eps = self._activations(weight, norm, stated) if x.shape[0] > 1 else None, self._sizes.eps
        if rows and norm:
            x = ops.rmsnorm(
                x, norm.weight, eps=eps, out_scheme=rows.scheme, global_scale=rows.global_scale, absmax=rows.absmax
            )
        elif rows:
            x = rows.quantize(x)
        elif norm:
            more |= {"norm_weight": norm.weight, "eps": eps}
        run_matmul(x, weight, Epilogue(**more), Wanted(out=out))

    def _attend(self, rows: _Rows, number: int) -> None:
        (tokens, width), sizes, position, cache = rows.qkv.shape, self._sizes, self.position, self._caches[number]
        q_weight, k_weight = self._weights.layers[number].head_norms or (None, None)
        rotation: dict[str, Any] = {"q_weight": q_weight, "k_weight": k_weight, "eps": sizes.eps}
        window, heads = sizes.window_of(number), (tokens, sizes.heads, sizes.head)
        if tokens == 1:
            out = rows.attended.view(_BF16, heads)
            ops.rope_decode(rows.qkv, *cache, self._frequencies, position, window=window, out=out, **rotation)
            return
        q, out = (each.view(_BF16, (1, *heads)) for each in (rows.q, rows.attended))
        ops.rope_cache(rows.qkv.view(_BF16, (1, tokens, width)), *cache, self._frequencies, position, out=q, **rotation)
        attend(
            q, 4, Stored(cache[0]), Stored(cache[1]), Extent(position, added=tokens), Scoring(window=window), out=out
        )

    def _layer(self, rows: _Rows, number: int) -> None:
        layer, x = self._weights.layers[number], rows.x
        self._product(rows.qkv, x, layer.qkv, layer.attention_norm, layer.inputs.qkv, bias=layer.qkv_bias)
        self._attend(rows, number)
        self._product(x, rows.attended, layer.out, None, layer.inputs.out, residual=x)
        self._product(rows.hidden, x, layer.gate, layer.ffn_norm, layer.inputs.gate, activation="silu", up=layer.up)
        self._product(x, rows.hidden, layer.down, None, layer.inputs.down, residual=x)

    def run(self, ids: Array, *, samples: bool) -> None:
        """Take the tokens `ids` through the model. With `samples` the next is drawn; otherwise it is the likeliest."""
        (tokens,), hidden, weights = ids.shape, self._sizes.hidden, self._weights
        rows = self._short.first(tokens) if tokens <= SHORT else _Rows.of(self._sizes, tokens, ids.device)
        with self._workspace:
            ops.embedding(ids, weights.embedding, out=rows.x)
            for number in range(len(weights.layers)):
                self._layer(rows, number)
            last = rows.x.view(_BF16, (1, hidden), (tokens - 1) * hidden * _BF16.itemsize)
            self._product(self.logits, last, weights.output, weights.norm, None)
            token = self.ids.view("s32", 1)
            choose(self.logits, self.position, self.sampling if samples else None, token, None, advance=tokens)

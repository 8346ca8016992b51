"""The launches that take some tokens through a model. One token makes eight for each layer."""

from typing import Any, NamedTuple

import numpy as np

from ptxgen import ops
from ptxgen.formats.schemes import get_scheme
from ptxgen.isa.table import exists_on
from ptxgen.kernels.llm import setups
from ptxgen.models.architecture import Architecture
from ptxgen.models.weights import Layer, Matrix, Norm, Weights
from ptxgen.ops.buffers import known_buffers
from ptxgen.ops.dispatch import Epilogue, run_matmul
from ptxgen.ops.homes import ON_DEVICE
from ptxgen.ops.loading import loaded
from ptxgen.ops.product import chip_of
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.ops.workspace import Workspace
from ptxgen.runtime.array import Array
from ptxgen.runtime.device import Device
from ptxgen.tiles.atoms import MmaAtom

_BF16 = np.dtype("bfloat16")
_COUNTERS_PER_SM = 32
"""Enough for any product, so that no captured step has to clear more."""


class Sampling(NamedTuple):
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


def cache_shape(architecture: Architecture, context: int) -> tuple[int, ...]:
    """Of a layer's keys, and of its values."""
    return architecture.kv_heads, context, architecture.head


class Forward:
    """It holds the cache. A pass ends with `logits` of its last token, the next `token`, and `position` moved on."""

    def __init__(
        self, architecture: Architecture, weights: Weights, context: int, device: Device, *, narrow_prefill: bool
    ) -> None:
        self._sizes, self._weights, self._context, self._device = architecture, weights, context, device
        self._narrows = narrow_prefill and exists_on(MmaAtom("m16n8k64.e2m1.4X.ue4m3").spelling, device.target)
        self._caches = [[device.empty(cache_shape(architecture, context), _BF16) for _ in "kv"] for _ in weights.layers]
        self._frequencies = device.array(np.array(architecture.frequencies, np.float32))
        self._heads = architecture.heads, architecture.kv_heads, architecture.head, context
        self._decode = setups.fmha_decode(*self._heads, chip_of(device).sms)
        self._workspace = Workspace(device, ON_DEVICE)
        self._workspace.holding(0, max(self._decode.counters, _COUNTERS_PER_SM * chip_of(device).sms))
        self.position, self.token = device.zeros(1, "u32"), device.zeros(1, "u32")

    def _launch(self, setup: setups.Setup, *arguments: object) -> None:
        loaded(self._device, setup.kernel, **setup.params).launch(*arguments, grid=setup.grid)

    def _rows(self, tokens: int, width: int) -> Array:
        return ON_DEVICE.empty(self._device, (tokens, width), _BF16)

    def _scheme_for(self, weight: Matrix, tokens: int) -> str | None:
        """That in which rows meet the weight on block-scaled tensor cores, if they do."""
        if not (self._narrows and tokens > 1 and isinstance(weight, QuantizedTensor)):
            return None
        return ("nvfp4" if weight.scheme.two_level else "mxfp8") if weight.scheme.layout == "interleaved" else None

    def _normed(self, x: Array, norm: Norm, scheme: str | None = None) -> Any:
        if scheme is None:
            buffers: list[Any] = [result := self._rows(*x.shape), 0, 0]
        else:
            data, scales = (
                ON_DEVICE.empty(self._device, sizes, np.dtype(dtype))
                for sizes, dtype in known_buffers(get_scheme(scheme), x.shape)[:2]
            )
            self._device.clear(scales)
            buffers = [data, scales, norm.scale]
            parts = tuple(buffers[: 2 + get_scheme(scheme).two_level])
            result = QuantizedTensor(get_scheme(scheme).text, x.shape, "bf16", parts, ON_DEVICE, self._device)  # type: ignore[assignment]
        self._launch(
            setups.rmsnorm(x.shape[0], x.shape[1], out_dtype=scheme),
            *buffers,
            0,
            x,
            0,
            norm.weight,
            x.shape[0],
            self._sizes.eps,
        )
        return result

    def _product(self, x: Any, weight: Matrix, **epilogue: Any) -> Array:
        if isinstance(x, Array) and (scheme := self._scheme_for(weight, x.shape[0])):
            x = ops.quantize(x, scheme)
        return run_matmul(x, weight, Epilogue(**epilogue), workspace=self._workspace)

    def _attend(self, qkv: Array, layer: Layer, cache: list[Array]) -> Array:
        (tokens, stride), sizes, context = qkv.shape, self._sizes, self._context
        q, out = (self._rows(tokens, sizes.heads * sizes.head) for _ in range(2))
        rope = setups.rope_cache(tokens, *self._heads, norm=sizes.norms_heads)
        self._launch(
            rope,
            q,
            *cache,
            qkv,
            *(layer.head_norms or (0, 0)),
            self._frequencies,
            self.position,
            tokens,
            stride,
            context,
            sizes.eps,
        )
        if tokens == 1:
            setup, rest = self._decode, (*self._workspace.holding(self._decode.partials, self._decode.counters), 1)
        else:
            setup, rest = setups.fmha_prefill(tokens, *self._heads), (0, tokens, tokens)
        self._launch(setup, out, q, *cache, self.position, *rest, context, sizes.head**-0.5)
        return out

    def layer(self, x: Array, number: int) -> Array:
        layer, tokens = self._weights.layers[number], x.shape[0]
        qkv = self._product(self._normed(x, layer.attention_norm, self._scheme_for(layer.qkv, tokens)), layer.qkv)
        x = self._product(self._attend(qkv, layer, self._caches[number]), layer.out, residual=x)
        normed = self._normed(x, layer.ffn_norm, self._scheme_for(layer.gate, tokens))
        hidden = self._product(normed, layer.gate, activation="silu", up=layer.up)
        return self._product(hidden, layer.down, residual=x)

    def run(self, ids: Array, sampling: Sampling) -> Array:
        """Gives the logits."""
        (tokens,), sizes, weights = ids.shape, self._sizes, self._weights
        x = self._rows(tokens, sizes.hidden)
        self._launch(setups.embedding(tokens, sizes.hidden), x, weights.embedding, ids, tokens, sizes.vocabulary)
        for number in range(len(weights.layers)):
            x = self.layer(x, number)
        last = x.view(_BF16, (1, sizes.hidden), (tokens - 1) * sizes.hidden * _BF16.itemsize)
        logits = self._product(self._normed(last, weights.norm), weights.output, out_dtype="f32")
        choose, settings = (setups.sample, sampling) if sampling.temperature else (setups.argmax, ())
        self._launch(
            choose(1, sizes.vocabulary, advance=True),
            self.token,
            logits,
            self.position,
            sizes.vocabulary,
            tokens,
            *settings,
        )
        return logits

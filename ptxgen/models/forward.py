"""The launches that take some tokens through a model. One token makes eight for each layer."""

from typing import Any, NamedTuple

import numpy as np

from ptxgen import ops
from ptxgen.checkpoints.activations import Activations
from ptxgen.errors import InputError
from ptxgen.isa.table import exists_on
from ptxgen.models.architecture import Architecture
from ptxgen.models.weights import Layer, Matrix, Norm, Weights
from ptxgen.ops.launching import Workspace, chip_of
from ptxgen.ops.llm.attention import run_fmha_decode, run_fmha_prefill
from ptxgen.ops.llm.sampling import choose
from ptxgen.ops.product.dispatch import Epilogue, run_matmul
from ptxgen.ops.results import Wanted
from ptxgen.ops.tensor import QuantizedTensor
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
        self._sizes, self._weights = architecture, weights
        self._target, self._as_calibrated = device.target, narrow_prefill
        if architecture.windowed and (architecture.window or context) < context:
            raise InputError(f"The model's sliding_window is {architecture.window}; use a context of no more.")
        self._narrows = narrow_prefill and exists_on(MmaAtom("m16n8k64.e2m1.4X.ue4m3").spelling, device.target)
        shape = 1, *cache_shape(architecture, context)
        self._caches = [(device.empty(shape, _BF16), device.empty(shape, _BF16)) for _ in weights.layers]
        self._frequencies = device.array(np.array(architecture.frequencies, np.float32))
        norms = [norm for layer in weights.layers for norm in (layer.attention_norm, layer.ffn_norm)]
        self._tensor_scales = {norm: float(norm.scale.numpy()[0]) for norm in norms if self._narrows}
        self._workspace = Workspace(device)
        self._workspace.holding(0, _COUNTERS_PER_SM * chip_of(device).sms)
        self.position, self.token = device.zeros(1, "u32"), device.zeros(1, "s32")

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
        return (
            Activations("nvfp4", norm and self._tensor_scales.get(norm))
            if weight.scheme.two_level
            else Activations("mxfp8")
        )

    def _product(
        self,
        x: Any,
        weight: Matrix,
        norm: Norm | None = None,
        dtype: str = "bf16",
        stated: Activations | None = None,
        **more: Any,
    ) -> Array:
        """`x @ weight.T`, after a norm of x if one is given. `more` is the rest of the epilogue."""
        rows, eps = self._activations(weight, norm, stated) if x.shape[0] > 1 else None, self._sizes.eps
        if rows and norm:
            x = ops.rmsnorm(
                x, norm.weight, eps=eps, out_scheme=rows.scheme, global_scale=rows.global_scale, absmax=rows.absmax
            )
        elif rows:
            x = rows.quantize(x)
        elif norm:
            more |= {"norm_weight": norm.weight, "eps": eps}
        return run_matmul(x, weight, Epilogue(**more), Wanted(dtype))

    def _attend(self, qkv: Array, layer: Layer, cache: tuple[Array, Array]) -> Array:
        (tokens, width), sizes, position = qkv.shape, self._sizes, self.position
        q_weight, k_weight = layer.head_norms or (None, None)
        rows, norms = qkv.view(_BF16, (1, tokens, width)), {"q_weight": q_weight, "k_weight": k_weight}
        q = ops.rope_cache(rows, *cache, self._frequencies, position, eps=sizes.eps, **norms)
        if tokens == 1:
            out = run_fmha_decode(q.view(_BF16, q.shape[1:]), *cache, position, None, added=1)
        else:
            out = run_fmha_prefill(q, *cache, position, None, True, None, False, added=tokens)
        return out.view(_BF16, (tokens, sizes.heads * sizes.head))

    def layer(self, x: Array, number: int) -> Array:
        layer = self._weights.layers[number]
        qkv = self._product(x, layer.qkv, layer.attention_norm, stated=layer.inputs.qkv, bias=layer.qkv_bias)
        x = self._product(
            self._attend(qkv, layer, self._caches[number]), layer.out, stated=layer.inputs.out, residual=x
        )
        hidden = self._product(x, layer.gate, layer.ffn_norm, stated=layer.inputs.gate, activation="silu", up=layer.up)
        return self._product(hidden, layer.down, stated=layer.inputs.down, residual=x)

    def run(self, ids: Array, sampling: Sampling) -> Array:
        """Take the tokens `ids` through the model, and return the logits of what follows the last."""
        (tokens,), hidden, weights = ids.shape, self._sizes.hidden, self._weights
        with self._workspace:
            x = ops.embedding(ids, weights.embedding)
            for number in range(len(weights.layers)):
                x = self.layer(x, number)
            last = x.view(_BF16, (1, hidden), (tokens - 1) * hidden * _BF16.itemsize)
            logits = self._product(last, weights.output, weights.norm, "f32")
            choose(logits, self.position, sampling if sampling.temperature else None, self.token, None, advance=tokens)
        return logits

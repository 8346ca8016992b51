"""What a model's configuration says of its layers. A setting that would change them and is not built is refused."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from ptxgen.errors import InputError

FAMILIES = "llama", "mistral", "qwen2", "qwen3"
HEAD_SIZES = range(16, 257, 16)

_ONLY = {
    "attention_bias": False,
    "mlp_bias": False,
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
}
"""The one value of each that is implemented."""
_LLAMA3 = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"


def _refuse(name: str, value: object, implemented: str) -> InputError:
    return InputError(f"The model's {name} is {value!r}, which is not implemented; ptxgen runs {implemented}.")


def _number(settings: Mapping[str, Any], name: str, kind: type, default: float | None = None) -> Any:
    value = default if settings.get(name) is None else settings[name]
    if type(value) not in (int, kind) or not 0 < value < 2**31:  # type: ignore[operator]
        wanted = "whole number" if kind is int else "number"
        raise InputError(f"The model's config.json must give {name} as a positive {wanted}, not {value!r}.")
    return value


@frozen
class Architecture:
    """The sizes and settings of a decoder's layers."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head: int
    vocabulary: int
    context: int
    eps: float
    norms_heads: bool
    """Whether each head of q and of k has an RMS norm, as in Qwen3."""
    biases_qkv: bool
    """Whether the q, k and v projections add a bias, as in Qwen2."""
    window: int | None
    windowed: Collection[int]
    """The layers in which a token attends to the last `window` tokens alone."""
    tied: bool
    frequencies: tuple[float, ...]
    """Of the rotary embedding, in radians for each position."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Architecture":
        if not config:
            raise InputError("The model has no config.json; give its folder or its name on the hub.")
        if (family := config.get("model_type")) not in FAMILIES:
            raise _refuse("model_type", family, ", ".join(FAMILIES))
        for name, only in _ONLY.items():
            if config.get(name) not in (None, only):
                raise _refuse(name, config[name], f"{only!r} alone")
        layers = _number(config, "num_hidden_layers", int)
        window, windowed = _windows(config, layers)
        hidden, heads = _number(config, "hidden_size", int), _number(config, "num_attention_heads", int)
        kv_heads = _number(config, "num_key_value_heads", int, heads)
        if (head := _number(config, "head_dim", int, 128 if family == "qwen3" else hidden // heads)) not in HEAD_SIZES:
            raise _refuse("head_dim", head, "heads of a multiple of 16, up to 256")
        if heads % kv_heads:
            raise _refuse("num_key_value_heads", kv_heads, f"those that divide its {heads} heads")
        sizes = {name: _number(config, name, int) for name in ("hidden_size", "intermediate_size")}
        for name in (name for name, size in sizes.items() if size % 16):
            raise _refuse(name, sizes[name], "multiples of 16")
        return cls(
            layers=layers,
            hidden=hidden,
            intermediate=sizes["intermediate_size"],
            heads=heads,
            kv_heads=kv_heads,
            head=head,
            vocabulary=_number(config, "vocab_size", int),
            context=_number(config, "max_position_embeddings", int),
            eps=_number(config, "rms_norm_eps", float, 1e-6),
            norms_heads=family == "qwen3",
            biases_qkv=family == "qwen2",
            window=window,
            windowed=windowed,
            tied=bool(config.get("tie_word_embeddings")),
            frequencies=tuple(_frequencies(config, head).tolist()),
        )

    def window_of(self, layer: int) -> int | None:
        """Return a layer's sliding window, or None if it attends to the whole context."""
        return self.window if layer in self.windowed else None

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each of a layer's tensors, by its name within the layer."""
        queries, keys = self.heads * self.head, self.kv_heads * self.head
        weights = {
            "input_layernorm": (self.hidden,),
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            **dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"] * self.norms_heads, (self.head,)),
            "self_attn.o_proj": (self.hidden, queries),
            "post_attention_layernorm": (self.hidden,),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }
        biases = {
            f"self_attn.{name}_proj.bias": weights[f"self_attn.{name}_proj"][:1] for name in "qkv" * self.biases_qkv
        }
        return {f"{name}.weight": shape for name, shape in weights.items()} | biases


def _windows(config: Mapping[str, Any], layers: int) -> tuple[int | None, Collection[int]]:
    """Return the sliding window and the layers that have it, with the defaults of `transformers`."""
    family, kinds, size = config["model_type"], config.get("layer_types"), config.get("sliding_window", 4096)
    if family == "llama" and config.get("sliding_window") and config.get("use_sliding_window") is not False:
        raise _refuse("sliding_window", size, "a llama with attention over the whole context")
    is_on = size is not None and (family == "mistral" or (family != "llama" and config.get("use_sliding_window")))
    window = _number(config, "sliding_window", int, size) if is_on else None
    if not kinds:
        first = 0 if family == "mistral" else config.get("max_window_layers", 28)
        return window, range(first and _number(config, "max_window_layers", int, first), layers) if is_on else ()
    known = ["sliding_attention"] * bool(is_on) + ["full_attention"] * (family != "mistral" or not is_on)
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in known for kind in kinds):
        raise _refuse("layer_types", kinds, f"{layers} layers of {' or '.join(known)} with these settings")
    return window, tuple(number for number, kind in enumerate(kinds) if kind == "sliding_attention")


def _frequencies(config: Mapping[str, Any], head: int) -> NDArray[Any]:
    """Return the rotary frequencies, from `rope_parameters` or, in older models, `rope_theta` and `rope_scaling`."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(name) or {}
    kind = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else None
    known = {"rope_type", "type", "rope_theta", *(_LLAMA3 if kind == "llama3" else ())}
    if (
        kind not in ("default", "llama3")
        or {key for key, value in rope.items() if (key, value) not in list(_ONLY.items())} - known
    ):
        raise _refuse(name, rope, "rope with no scaling, or with that of llama3")
    newer = config.get("rope_parameters")
    settings = {**config, **(newer if isinstance(newer, dict) else {}), **rope}
    plain = float(_number(settings, "rope_theta", float, 10_000)) ** -(np.arange(0, head, 2) / head)
    if kind == "default":
        return plain
    factor, low, high, trained = (_number(rope, key, float) for key in _LLAMA3)
    if high <= low:
        raise InputError(f"In the model's {name}, high_freq_factor must be above low_freq_factor.")
    kept = ((trained * plain / math.tau - low) / (high - low)).clip(0, 1)  # By the turns within the trained context.
    return plain * (kept + (1 - kept) / factor)

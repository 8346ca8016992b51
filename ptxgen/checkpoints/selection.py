"""Which of a model's tensors are the weights of linear layers. A file does not say, so names and shapes must."""

import fnmatch
import re
from collections.abc import Sequence

from ptxgen.checkpoints.container import Entry
from ptxgen.checkpoints.conventions import FLOATS
from ptxgen.formats.schemes import Scheme

_KEPT = {
    "an embedding or the output layer": r"embed|(\b|_)emb(\b|_)|\b(wte|wpe|shared|lm_head|\w*attention_bias)$",
    "a router of experts": r"(^|\.)(gate|router|shared_expert_gate|router\.\w+)$",
    "stored transposed, as a Conv1D": r"(^|\.)h\.\d+\.\w+\.(c_attn|c_fc|c_proj|q_attn)$",
}
_FUSED = r"\.[qkv]_proj$", r"\.(gate|up)_proj$", r"\.w[13]$"


def layer_of(name: str, entry: Entry) -> str | None:
    """Return the layer's name, if the tensor may be a linear layer's weight."""
    return name.removesuffix(".weight") if name.endswith(".weight") and len(entry.shape) == 2 else None


def reason_to_skip(name: str, entry: Entry, scheme: Scheme, patterns: Sequence[str]) -> str | None:
    """Return why a tensor stays as it is, or None if it is to be quantised."""
    if (layer := layer_of(name, entry)) is None:
        return "not the weight of a linear layer"
    if any(fnmatch.fnmatchcase(each, pattern) for pattern in patterns for each in (layer, name)):
        return "asked for"
    if kept := next((reason for reason, pattern in _KEPT.items() if re.search(pattern, layer)), None):
        return kept
    if entry.dtype not in FLOATS or not entry.size:
        return f"it holds {entry.dtype if entry.size else 'nothing'}"
    block_rows, group = scheme.granularity
    if block_rows == 1 and group and entry.shape[1] % group:
        return f"its width of {entry.shape[1]} is not a multiple of {group}"
    return None


def is_expert(name: str) -> bool:
    """Whether a tensor belongs to one of a layer's numbered experts."""
    return bool(re.search(r"(^|\.)experts\.\d+\.", name))


def fused_with(layer: str) -> str:
    """Return a key that layers share if servers such as vLLM run them as one product, with one tensor scale."""
    return next(
        (re.sub(pattern, f".{number}", layer) for number, pattern in enumerate(_FUSED) if re.search(pattern, layer)),
        layer,
    )

"""Which of a model's tensors are the weights of linear layers. A file does not say, so names and shapes must."""

import fnmatch
import re
from collections.abc import Sequence

from ptxgen.checkpoints.container import Entry
from ptxgen.checkpoints.conventions import Convention

_KEPT = {
    "an embedding or the output layer": r"embed|(\b|_)emb(\b|_)|\b(wte|wpe|shared|lm_head|\w*attention_bias)$",
    "a router of experts": r"(^|\.)(gate|router|shared_expert_gate|router\.\w+)$",
    "stored transposed, as a Conv1D": r"(^|\.)h\.\d+\.\w+\.(c_attn|c_fc|c_proj|q_attn)$",
}
_FUSED = r"\.[qkv]_proj$", r"\.(gate|up)_proj$", r"\.w[13]$"


def layer_of(name: str, entry: Entry) -> str | None:
    """If a tensor may be a linear layer's weight."""
    return name.removesuffix(".weight") if name.endswith(".weight") and len(entry.shape) == 2 else None


def reason_to_skip(name: str, entry: Entry, convention: Convention, patterns: Sequence[str]) -> str | None:
    if (layer := layer_of(name, entry)) is None:
        return "not the weight of a linear layer"
    if any(fnmatch.fnmatchcase(each, pattern) for pattern in patterns for each in (layer, name)):
        return "asked for"
    if kept := next((reason for reason, pattern in _KEPT.items() if re.search(pattern, layer)), None):
        return kept
    if entry.dtype not in ("BF16", "F16", "F32") or not entry.size:
        return f"it holds {entry.dtype if entry.size else 'nothing'}"
    block_rows, group = convention.scheme.granularity
    if block_rows == 1 and group and entry.shape[1] % group:
        return f"its width of {entry.shape[1]} is not a multiple of {group}"
    return None


def fused_with(layer: str) -> str:
    """The same for the layers that servers such as vLLM run as one product, which must share their tensor scale."""
    return next(
        (re.sub(pattern, f".{number}", layer) for number, pattern in enumerate(_FUSED) if re.search(pattern, layer)),
        layer,
    )

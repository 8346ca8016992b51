"""The attention back end that `transformers` runs for `attn_implementation="ptxgen"`. Importing this registers it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.utils.import_utils import is_tracing

from ptxgen.errors import InputError
from ptxgen.kernels.attention.decode_plan import MAX_GROUP
from ptxgen.ops.llm.attention import fmha_decode, fmha_prefill
from ptxgen.ops.llm.paged import paged_attention

NAME = "ptxgen"
_WINDOWS = {"sliding_window_overlay": 0, "sliding_window_bidirectional_overlay": 1}
"""The functions of `transformers` that make windows, and what their size lacks of our `window`."""
_OTHER = 'use attn_implementation="sdpa" or "eager"'


class Kept(NamedTuple):
    """For each sequence, the positions that are not padding, followed by the others; and the number of the former."""

    order: torch.Tensor
    counts: torch.Tensor

    @classmethod
    def of(cls, is_real: torch.Tensor) -> "Kept":
        return cls(torch.argsort(~is_real, dim=1, stable=True), is_real.sum(1, dtype=torch.int32))

    def spread(self, x: torch.Tensor) -> torch.Tensor:
        """The order, spread over `x[batch, heads, positions, head]`."""
        return self.order[:, None, :, None].expand(x.shape)


class Mask(NamedTuple):
    """What a model's layers get in place of a matrix of queries by keys. None stands for no padding."""

    causal: bool
    window: int | None
    keys: Kept | None = None
    queries: Kept | None = None

    @property
    def ndim(self) -> int:
        """By this `transformers` tells a finished mask from a padding mask."""
        return 4

    def contiguous(self) -> "Mask":
        return self


def _terms(function: Callable[..., Any]) -> Iterator[tuple[str, list[Any]]]:
    """The name of each mask function that `function` is the conjunction of, with the values that it was made for."""
    name, values = function.__qualname__.partition(".")[0], [cell.cell_contents for cell in function.__closure__ or ()]
    if name == masking_utils.and_masks.__name__:
        for term in values[0]:
            yield from _terms(term)
    else:
        yield name, values


def _pattern(function: Callable[..., Any]) -> Mask:
    mask = Mask(causal=False, window=None)
    for name, values in _terms(function):
        if name in _WINDOWS:
            mask = mask._replace(window=values[0] + _WINDOWS[name])
        elif name == masking_utils.causal_mask_function.__name__:
            mask = mask._replace(causal=True)
        elif name != masking_utils.bidirectional_mask_function.__name__:
            raise InputError(f"ptxgen's masks are causal or full, with a window and padding, and not {name}; {_OTHER}.")
    return mask


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    device: Any = None,
    **_: Any,
) -> Mask:
    """Describe a mask once for all layers. The unused end of a static cache counts as padding."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    mask, first_query = _pattern(mask_function), q_offset - kv_offset
    is_positional = mask.causal or mask.window is not None
    is_filled = not is_positional or (isinstance(first_query, int) and first_query + q_length == kv_length)
    if attention_mask is None and is_filled:
        return mask
    is_real = torch.ones((batch_size, kv_length), dtype=torch.bool, device=device)
    if attention_mask is not None:
        padded = torch.nn.functional.pad(attention_mask, (0, kv_offset + kv_length - attention_mask.shape[1]))
        is_real = padded[:, kv_offset:].bool()
    if is_filled and not is_tracing(is_real) and is_real.all():
        return mask
    if not is_positional:
        return mask._replace(keys=Kept.of(is_real))
    positions = torch.arange(kv_length, device=is_real.device)
    is_real = is_real & (positions < first_query + q_length)
    return mask._replace(keys=Kept.of(is_real), queries=Kept.of(is_real[:, positions[:q_length] + first_query]))


def _one_query(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, keys: Kept | None, options: dict[str, Any]) -> Any:
    """With padding, each key is a page of its own, so that the cache is read where it is."""
    batch, kv_heads, length, head = k.shape
    if keys is None:
        return fmha_decode(q, k, v, **options)
    shape, strides = ((batch - 1) * kv_heads * length + length, 1, kv_heads, head), (head, head, length * head, 1)
    table = keys.order + torch.arange(batch, device=k.device)[:, None] * (kv_heads * length)
    k_pages, v_pages = (x.contiguous().as_strided(shape, strides) for x in (k, v))
    return paged_attention(q, k_pages, v_pages, table, keys.counts, **options)


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Mask, options: dict[str, Any]) -> Any:
    """Return `[batch, tokens, heads, head]` for inputs that have their heads before their tokens."""
    keys, queries = mask.keys, mask.queries
    if q.shape[2] == 1 and q.shape[1] <= MAX_GROUP * k.shape[1]:
        return _one_query(q[:, :, 0], k, v, keys, options)[:, None]
    k, v = (x.gather(2, keys.spread(x)) if keys else x for x in (k, v))
    q = q.gather(2, queries.spread(q)) if queries else q
    sizes: dict[str, Any] = {"lengths": keys and keys.counts, "counts": queries and queries.counts}
    out = fmha_prefill(q.transpose(1, 2), k, v, **sizes, causal=mask.causal, **options)
    return torch.empty_like(out).scatter_(1, queries.spread(q).transpose(1, 2), out) if queries else out


def _require_supported(module: Any, query: torch.Tensor, mask: Any, dropout: float, more: dict[str, Any]) -> None:
    if module.training and query.requires_grad:
        raise InputError(f"ptxgen's attention has no gradient; call model.eval(), or for training {_OTHER}.")
    if dropout or more.get("position_bias") is not None:
        raise InputError(f"ptxgen's attention has no {'dropout' if dropout else 'bias'}; {_OTHER}.")
    if mask is not None and not isinstance(mask, Mask):
        raise InputError(f"ptxgen's attention takes no matrix as its mask; give a [batch, tokens] one, or {_OTHER}.")


def attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: torch.Tensor | None = None,
    **more: Any,
) -> tuple[torch.Tensor, None]:
    """Return a layer's attention, and None for its weights. Heads of other sizes are padded with zeros."""
    _require_supported(module, query, attention_mask, dropout, more)
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    if dtype not in (torch.bfloat16, torch.float16):
        raise InputError(f"ptxgen's attention runs in bfloat16 or float16, not {dtype}; load the model in one of them.")
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    mask, head = attention_mask or Mask(causal, sliding_window), max(query.shape[-1], value.shape[-1])
    head += -head % 16
    q, k, v = (
        (x if x.shape[-1] == head else torch.nn.functional.pad(x, (0, head - x.shape[-1]))).to(dtype)
        for x in (query, key, value)
    )
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    out = _attend(q, k, v, mask, {"scale": scale, "window": mask.window, "softcap": softcap or None, "sinks": s_aux})
    return out[..., : value.shape[-1]].contiguous(), None


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)

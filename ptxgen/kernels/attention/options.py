"""The parameters of the attention kernels, and the sizes that they take."""

import numbers
from typing import Any, Literal

from attrs import frozen

from ptxgen.errors import InputError
from ptxgen.kernels.llm.limits import MAX_POSITIONS, Half, group_of, require_size

MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
MAX_HEAD = 256
SCALE_GROUP = 16
"""The elements of NVFP4 that share a block scale."""

Alignment = Literal[1, 2, 4, 8, 16]


def require_head(head: Any) -> int:
    if not isinstance(head, numbers.Integral) or int(head) not in range(16, MAX_HEAD + 1, 16):
        way_out = " Pad the heads with zeros, and give scale." * (head in range(1, MAX_HEAD))
        raise InputError(f"Attention takes heads of any multiple of 16 up to {MAX_HEAD}, not {head!r}.{way_out}")
    return int(head)


@frozen(kw_only=True, cache_hash=True)
class Options:
    """Each kernel has some of these as its parameters."""

    heads: int = 32
    kv_heads: int = 8
    head: int = 128
    dtype: Half = "bf16"
    cache: Literal["same", "e4m3", "e5m2", "nvfp4"] = "same"
    page_size: int = 0
    """0 for a contiguous cache."""
    align: Alignment = 16
    """The bytes that the cache's addresses and strides are multiples of."""
    scale_align: Alignment = 1
    """The same for NVFP4's block scales."""
    queries: Literal["all", "counted", "packed"] = "all"
    """Each sequence has `tokens` queries, or the first `counts` of them, or its span of `query_starts`."""
    causal: bool = True
    windowed: bool = False
    capped: bool = False
    sinks: bool = False
    lse: bool = False
    tile_m: Literal[64, 128, 192] = 128
    overlap: bool = True
    """On `wgmma`, a warpgroup's softmax runs under its own second product too, which takes more registers."""
    multicast: bool = False
    """On `wgmma`, a cluster of two blocks takes two heads, and fetches their keys and values once."""
    skip_decode: bool = False
    """Prefill leaves packed sequences of one query to the decode kernel."""
    splits: Literal[0, 1, 2, 3, 4, 5, 6, 7, 8] = 0
    """The blocks, as one cluster, that share a head's keys in decode. With 0 the grid has any number of them."""
    fixed_tokens: int = 0
    fixed_keys: int = 0
    rope: Literal["none", "plain", "norm"] = "none"
    slot_type: Literal["u32", "u64"] = "u32"

    def __attrs_post_init__(self) -> None:
        group_of(self.heads, self.kv_heads)
        require_head(self.head)
        require_size("fixed_tokens", self.fixed_tokens, MAX_POSITIONS, 0)
        require_size("fixed_keys", self.fixed_keys, MAX_POSITIONS, 0)
        if require_size("The page size", self.page_size, MAX_POSITIONS, 0).bit_count() > 1:
            raise InputError(f"The page size must be a power of two, not {self.page_size}.")
        if self.rope != "none" and (self.page_size or self.is_quantized or self.queries != "all" or self.align < 2):
            raise InputError(f"rope={self.rope} appends to a contiguous cache of {self.dtype}, a token for each row.")

    @property
    def group(self) -> int:
        """The number of query heads that share a head of keys and values."""
        return self.heads // self.kv_heads

    @property
    def is_quantized(self) -> bool:
        return self.cache != "same"

    @property
    def stored(self) -> str:
        """The type of the cache's elements."""
        return {"same": self.dtype, "nvfp4": "e2m1"}.get(self.cache, self.cache)

    @property
    def row_bytes(self) -> int:
        """The size of one key or one value in the cache, without block scales."""
        return self.head * {"same": 16, "nvfp4": 4}.get(self.cache, 8) // 8

    @property
    def planes(self) -> tuple[str, ...]:
        """The arrays of the cache, by the names of their arguments."""
        return ("k_cache", "v_cache", "k_blocks", "v_blocks")[: 4 if self.cache == "nvfp4" else 2]

"""The cache as attention reads it: [batch, kv_heads, capacity, head]."""

from typing import Any, Literal

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import TYPES, u32, u64
from ptxgen.layout.nested import Index
from ptxgen.tiles.pipeline import Pipeline
from ptxgen.tiles.shared_layout import SharedLayout
from ptxgen.tiles.tensor import GlobalTensor

Head = Literal[64, 128]
MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
STAGES = 2
_LINE = 8
"""The threads that copy a row together, 128 bytes at a time. With more, each would test and address more rows."""


def key_count(k: Builder, length: Ptr[u32], added: Reg[u32], capacity: Reg[u32]) -> Reg[u32]:
    return k.min(k.min(k.ld(length), capacity) + k.min(added, capacity), capacity)


def pipeline_of(k: Builder, dtype: str, shape: tuple[int, int], threads: int) -> Pipeline:
    """A stage has a tile of keys and one of values."""
    return Pipeline(k, [SharedLayout.row_major(dtype, shape)] * 2, STAGES, threads, axis=0, across=_LINE)


def strip(
    k: Builder, cache: Ptr[Any], dtype: str, head: int, number: Reg[u32], capacity: Index, first: Index, count: Index
) -> GlobalTensor:
    """`count` rows of one head. What lies past them is never read, so it may hold anything."""
    row = k.mad_wide(number, capacity, k.cvt(u64, first) if isinstance(first, Reg) else first)
    return GlobalTensor.of(k, cache.view(TYPES[dtype]) + row * head, (count, head))

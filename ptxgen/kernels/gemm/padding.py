"""Padding the rows of an operand to the 16 bytes that a GEMM copies at a time."""

from functools import lru_cache
from typing import Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import u8, u32
from ptxgen.kernels.launch import Launch
from ptxgen.tiles.words import gather, load_words

THREADS = 128


@kernel(block=THREADS, grid="min(rows, 65536)")
def pad_rows(k: Builder, out: Ptr[Any], x: Ptr[Any], rows: Reg[u32], row_bytes: Reg[u32], words: Reg[u32]) -> None:
    """Copy rows of `row_bytes` into rows of `words`, with zeros after them."""
    with k.for_(k.ctaid.x, rows, k.nctaid.x) as row, k.for_(k.tid.x, words, THREADS) as word:
        source = x.view(u8).row(row, row_bytes) + 4 * word
        parts = [(load_words(k, source + byte, 1, 4 * word + byte < row_bytes)[0], 0) for byte in range(4)]
        k.st(out.view(u32).row(row, 4 * words) + word, gather(k, parts, 8)[0])


@lru_cache(maxsize=256)
def pad_launch(rows: int, row_bytes: int, padded_bytes: int) -> Launch:
    arguments = {"rows": rows, "row_bytes": row_bytes, "words": padded_bytes // 4}
    return Launch(pad_rows, {}, (min(rows, 65536),), arguments)

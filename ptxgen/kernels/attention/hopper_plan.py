"""The sizes of Hopper's prefill kernel, and the steps that its producers and consumers both walk through."""

from contextlib import AbstractContextManager
from typing import NamedTuple

from attrs import frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.values import Reg
from ptxgen.errors import InputError
from ptxgen.isa.targets import get_target
from ptxgen.isa.types import s32, u32
from ptxgen.kernels.attention.masks import Mask, Span
from ptxgen.kernels.attention.options import Options
from ptxgen.kernels.attention.sequences import QueryRows
from ptxgen.layout.nested import ceil_div
from ptxgen.tiles import Ring
from ptxgen.tiles.thread import WARPGROUP
from ptxgen.tiles.wgmma import ROWS

_SHARED_BYTES = get_target("sm_90a").max_shared - 4096
"""What is left for tiles, beside the barriers and their padding."""
_TILE_REGISTERS = {2: 192, 3: 128}
"""The registers that a consumer thread has for its fragments, by the number of consumer warpgroups."""
_MOST_STAGES = 4


class Plan(NamedTuple):
    warpgroups: int
    """The consumer warpgroups, which take 64 rows of a tile each."""
    step: int
    """The keys of one step."""
    overlap: bool
    """Off where it would gain nothing: past a head of 128 the products set the pace, and under a cap the softmax."""
    holds_queries: bool
    """Whether the queries stay in registers, which spares shared memory a third of the first product's reads."""
    query_stages: int
    stages: int
    pack: int
    """The heads in one tile. TMA copies the rows of one head, and `cp.async` those of a whole group."""

    @classmethod
    def of(cls, options: Options) -> "Plan":
        warpgroups, head = options.tile_m // ROWS, options.head
        if warpgroups not in _TILE_REGISTERS or (warpgroups == 3 and (head > 64 or options.overlap)):
            raise InputError("On wgmma, tile_m is 128; or 192 for heads of up to 64, with overlap=false.")
        if options.multicast and (options.page_size or options.group % 2):
            raise InputError("With multicast, pairs of heads share a contiguous cache; give multicast=false.")
        if options.queries == "packed" and not options.page_size:
            raise InputError("On wgmma, packed queries attend to a paged cache; give a page_size.")

        overlap = options.overlap and head <= 128 and not options.capped

        def spare_registers(step: int) -> int:
            output, scores, probabilities = head // 2, step // 2, step // 4
            return _TILE_REGISTERS[warpgroups] - output - scores - probabilities * (1 + overlap)

        def stages(step: int, query_stages: int) -> int:
            return min(_MOST_STAGES, (_SHARED_BYTES // options.row_bytes - query_stages * options.tile_m) // (2 * step))

        step = next(step for step in (128, 96, 64) if spare_registers(step) >= 0 and stages(step, 1) >= 2)
        holds_queries = spare_registers(step) >= head // 4 and not options.capped
        query_stages = 2 if stages(step, 2) >= 2 and not holds_queries else 1
        pack = options.group if options.page_size else 1
        return cls(warpgroups, step, overlap, holds_queries, query_stages, stages(step, query_stages), pack)

    @property
    def consumers(self) -> int:
        """The number of consumer threads."""
        return self.warpgroups * WARPGROUP


def tiles_of(options: Options, tokens: int, sequences: int) -> int:
    """The kernel's argument `tiles`: those of one sequence, or for packed queries a bound on those of all."""
    rows = tokens * Plan.of(options).pack
    return rows // options.tile_m + sequences + 1 if options.queries == "packed" else ceil_div(rows, options.tile_m)


class Rings(NamedTuple):
    queries: Ring
    keys: Ring
    values: Ring


@frozen
class Walk:
    """The steps of one tile of queries, which go back from the last key that it sees.

    So nothing past a sequence's length is read, and the causal edge is in the first step, which finds the maxima in
    any case. The last step may start before key 0, where the copies give zeros.
    """

    rows: QueryRows
    top: Reg[u32]
    step: int
    mask: Mask
    seen_by_all: Span
    end: Reg[s32]
    stop: Reg[s32]
    """Every step starts above this key."""

    @classmethod
    def of(cls, k: Builder, rows: QueryRows, top: Reg[u32]) -> "Walk":
        mask, step = rows.sequence.mask(k, rows.options, rows.given), Plan.of(rows.options).step
        seen, seen_by_all = mask.spans(top // rows.pack, (top + (rows.options.tile_m - 1)) // rows.pack)
        end = k.selp(k.max(seen.end, 0), 0, top // rows.pack < rows.sequence.queries)
        first = k.min(end - 1, 0 if seen.first is None else seen.first)  # Even a tile that sees nothing takes a step.
        return cls(rows, top, step, mask, seen_by_all, end, first - step)

    def starts(self) -> AbstractContextManager[Reg[s32]]:
        """A device loop over the first key of each step."""
        return self.rows.k.for_(self.end - self.step, self.stop, -self.step)

"""The weights' way from global memory to registers: each warp has a ring of stages of its own, filled by `cp.async`.

No warp waits for another, and what is in flight takes no registers.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import u8, u32
from ptxgen.kernels import dependent
from ptxgen.kernels.gemv.plan import CODE_BYTES, LINES, QUAD, STEP_BYTES, THREAD_ROWS, TILE_ROWS, VECTOR_BYTES
from ptxgen.kernels.gemv.scales import InnerScales, OuterScales, copy
from ptxgen.kernels.gemv.share import Share, either
from ptxgen.tiles.words import Words, load_words

PREFETCH_BYTES = 64 << 10
"""About how much a block asks L2 for while the kernel ahead still runs: a few microseconds of an SM's bandwidth."""

_PLANE_BYTES = CODE_BYTES // THREAD_ROWS


class Step(NamedTuple):
    """A thread's part of one step of a tile."""

    codes: list[list[Words]]
    """By row, and then by chunk."""
    scales: Words


def _place(line: Reg[u32], vector: Reg[u32] | int) -> Reg[u32]:
    """Return where 16 bytes of a row lie in a stage. The swizzle suits loads of 8 and 16 bytes and `ldmatrix`."""
    return line * STEP_BYTES + (((line & 2) | line // 4) ^ vector) * VECTOR_BYTES


class Stream:
    """Steps come in the order of passes, then tiles, then matrices. The copies run a whole ring ahead."""

    def __init__(self, share: Share, given: Mapping[str, Any]) -> None:
        self._share, k, plan = share, share.k, share.plan
        self._weights: list[Ptr[u8]] = [given[name].view(u8) for name in plan.matrices]
        self.scales: InnerScales | OuterScales | None = None
        if plan.scale_bytes:
            scales = [given[f"{name}_scales"].view(u8) for name in plan.matrices]
            self.scales = (InnerScales if plan.kind.inner_group else OuterScales)(share, scales)
        self._ring_size = plan.options.stages * plan.stage_bytes
        self._ring = k.shared(u8, plan.ring_bytes, align=128, dynamic=True) + share.warp * self._ring_size
        self._stage = k.var(u32, 0, name="stage")
        self._first, self._end = share.tile(0) - share.top, share.tile(share.count) - share.top
        self._tile, self._pass = k.var(self._first, name="fetched_tile"), k.var(u32, 0, name="fetched_pass")

        self._column = share.warp * STEP_BYTES + share.in_quad * VECTOR_BYTES
        own = share.kept(share.line * plan.row_bytes + self._column)
        self._sources = [weights.row(share.top, plan.row_bytes) + own for weights in self._weights]
        self._to = share.kept(_place(share.line, share.in_quad))
        if plan.run_bytes == 4:
            self._from = [share.kept(_place(share.lane % LINES, share.lane // LINES))]
        else:
            starts = [(chunk * QUAD + share.in_quad) * plan.run_bytes for chunk in range(plan.chunks)]
            self._from = [share.kept(_place(share.line, at // VECTOR_BYTES) + at % VECTOR_BYTES) for at in starts]

    def prefetch(self) -> None:
        """Ask L2 for the block's first rows, eight neighbours at a time, since those are one stretch of memory."""
        share, k, plan = self._share, self._share.k, self._share.plan
        budget = PREFETCH_BYTES // len(plan.matrices)
        row_bytes = min(plan.row_bytes, budget // TILE_ROWS)
        stretches = k.min(k.mov(u32, share.count * THREAD_ROWS), budget // (LINES * row_bytes))
        with k.if_(share.lane == 0), k.for_(share.warp, stretches, plan.options.warps) as number:
            row = share.tile(number // THREAD_ROWS) + number % THREAD_ROWS * plan.row_stride
            k.continue_(when=(row < share.origin) | (row + LINES > share.origin + share.n))
            for weights in self._weights:
                dependent.prefetch(k, weights.row(row, plan.row_bytes), LINES * row_bytes)
            if self.scales:
                self.scales.prefetch(row, row_bytes * 8 // plan.kind.bits)

    def start(self) -> None:
        """Fill the ring."""
        plan = self._share.plan
        for number in range(plan.options.stages):
            self._fill(self._ring + number * plan.stage_bytes, number)

    def take(self, matrix: int) -> Step:
        """Wait for the next step, which is of that matrix, load it, and start to refill its stage."""
        k, plan, stage = self._share.k, self._share.plan, self._ring + self._stage
        k.cp_async_wait_group(plan.options.stages - 1)
        k.bar_warp_sync()
        step = Step(self._codes(stage), self.scales.read(stage) if self.scales else [])
        k.bar_warp_sync()
        self._fill(stage, matrix + plan.options.stages)
        following = self._stage + plan.stage_bytes
        self._stage.set(k.selp(0, following, following == self._ring_size))
        return step

    def _codes(self, stage: Ptr[u8]) -> list[list[Words]]:
        k, size = self._share.k, self._share.plan.run_bytes
        planes, runs = range(0, CODE_BYTES, _PLANE_BYTES), [stage + offset for offset in self._from]
        if size == 4:
            return [[[word.view(u32)] for word in k.ldmatrix(runs[0] + plane, 4)] for plane in planes]
        return [[load_words(k, run + plane, size) for run in runs] for plane in planes]

    def _fill(self, stage: Ptr[u8], number: int) -> None:
        share, k, plan = self._share, self._share.k, self._share.plan
        matrix, tile, pass_ = number % len(plan.matrices), self._tile.get(), self._pass.get()
        is_left = pass_ < plan.passes
        is_past = pass_ * plan.pass_bytes + self._column >= plan.row_bytes if plan.has_tail else None
        first = self._sources[matrix] + (pass_ * plan.pass_bytes + tile * plan.row_bytes)
        own = stage + self._to
        for row in range(THREAD_ROWS):
            down = row * plan.row_stride
            source = first + down * plan.row_bytes
            absent = either(share.lacks(share.top + share.line + down + tile), is_past)
            copy(share, own + row * _PLANE_BYTES, source, VECTOR_BYTES, absent, prefetch="L2::128B", when=is_left)
        if self.scales:
            self.scales.fetch(stage, matrix, tile, pass_, is_left)
        k.cp_async_commit_group()
        if matrix == len(plan.matrices) - 1:
            self._advance()

    def _advance(self) -> None:
        k = self._share.k
        if self._share.plan.options.tiles == 1:
            self._pass += 1
            return
        following = self._share.after(self._tile)
        wraps = following == self._end
        self._tile.set(k.selp(self._first, following, wraps))
        k.add(self._pass, 1, out=self._pass, when=wraps)

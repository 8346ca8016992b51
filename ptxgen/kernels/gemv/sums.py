"""Each warp's partial sums. They live in shared memory, so that the loop over a block's tiles need not be unrolled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import f32, u32
from ptxgen.kernels.gemv.plan import LINES, QUAD
from ptxgen.kernels.gemv.share import Share

Fragment = Sequence[Reg[f32]]
"""A thread's four sums of one MMA: two rows of weights, each by two rows of activations."""

MMAS = 2
"""How many MMAs it takes to cover a tile's rows."""


class Position(NamedTuple):
    """Whose sums a fragment holds."""

    tile: Reg[u32]
    weight_row: Reg[u32]
    """Within the tile. The second is `row_stride` further on."""
    row: Reg[u32]
    """Of the activations. The second is the next."""


class Sums:
    """Fragments lie in the order of warp, matrix, tile, half, MMA, pair of rows and line, without the unused rows.

    The MMA's unused columns repeat the used ones, so their lanes store the same values to the same places.
    """

    def __init__(self, share: Share) -> None:
        self._share, k, plan = share, share.k, share.plan
        self._pairs = min(QUAD, plan.options.rows // 2)
        self._per_mma = LINES * self._pairs
        self.per_tile = plan.halves * MMAS * self._per_mma
        """The number of fragments in a tile."""
        self._per_matrix = plan.options.tiles * self.per_tile
        self._per_warp = len(plan.matrices) * self._per_matrix
        self._all = k.shared(f32, 4 * plan.options.warps * self._per_warp, dynamic=True)
        pair = share.in_quad % self._pairs
        self._own = self._all + 4 * (share.warp * self._per_warp + pair * LINES + (share.line ^ 2 * pair))

    def _places(self, tile: Ptr[f32], matrix: int) -> list[Ptr[f32]]:
        return [tile + 4 * (matrix * self._per_matrix + start) for start in range(0, self.per_tile, self._per_mma)]

    def clear(self) -> None:
        k = self._share.k
        for start in range(0, self._per_warp, self._per_mma):
            k.st(self._own + 4 * start, [k.mov(f32, 0.0)] * 4)

    @contextmanager
    def each_tile(self) -> Iterator[Ptr[f32]]:
        """Repeat a block for each of the block's tiles, given where the thread's sums of that tile are."""
        k = self._share.k
        if self._share.plan.options.tiles == 1:
            yield self._own
            return
        size = 4 * self.per_tile
        with k.for_(0, self._share.count * size, size) as start:
            yield self._own + start

    def load(self, tile: Ptr[f32], matrix: int) -> list[Fragment]:
        """Return the warp's fragments of a tile, by half and then by MMA."""
        return [self._share.k.ld(place, vec=4) for place in self._places(tile, matrix)]

    def store(self, tile: Ptr[f32], matrix: int, fragments: Sequence[Fragment]) -> None:
        for place, fragment in zip(self._places(tile, matrix), fragments, strict=True):
            self._share.k.st(place, list(fragment))

    def position(self, number: Reg[u32]) -> Position:
        """Return what the fragment of that number within a matrix holds."""
        plan, pair, mma = self._share.plan, number // LINES % self._pairs, number // self._per_mma
        weight_row = ((number % LINES) ^ 2 * pair) + mma % MMAS * (2 * plan.row_stride)
        return Position(number // self.per_tile, weight_row, mma // MMAS % plan.halves * 8 + 2 * pair)

    def total(self, number: Reg[u32], matrix: int) -> list[Reg[f32]]:
        """Return a fragment summed over the warps, in their order, so that results repeat."""
        first = self._all + 4 * number + 4 * matrix * self._per_matrix
        parts = [self._share.k.ld(first + 4 * w * self._per_warp, vec=4) for w in range(self._share.plan.options.warps)]
        return [sum(column[1:], column[0]) for column in zip(*parts, strict=True)]

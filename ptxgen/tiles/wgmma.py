"""Products of tiles on Hopper's `wgmma`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from attrs import evolve, field, frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.convert.bits import chunks, vector
from ptxgen.builder.values import Reg, Var
from ptxgen.errors import BuildError
from ptxgen.formats.elements import Element
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import f16, pred, u32, u64
from ptxgen.layout import fragments
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import Index, is_static
from ptxgen.signatures import checked
from ptxgen.tiles.elements import element_of
from ptxgen.tiles.fragment import Fragment, Tile, load
from ptxgen.tiles.partition import Partition
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SWIZZLE_ROWS
from ptxgen.tiles.thread import WARPGROUP, Thread, uniform

ROWS = 64
"""The rows of one instruction."""
WIDEST = 256
_WARP_ROWS, _COLUMN_UNIT, _STEP_BYTES = 16, 8, 32
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_FAMILIES = {
    ("f16",): ("f32", "f16"),
    ("bf16",): ("f32",),
    ("tf32",): ("f32",),
    ("e4m3", "e5m2"): ("f32", "f16"),
    ("s8", "u8"): ("s32",),
}
"""The inputs that can be multiplied with each other, and the types of their accumulator."""


def _pair(types: Any) -> tuple[Element, Element]:
    names = types.split(".") if isinstance(types, str) else types if isinstance(types, tuple | list) else [types]
    if len(names) not in (1, 2):
        raise BuildError(f'Give the input type of A and B, or one for each, as "bf16" or "e4m3.e5m2"; not {types!r}.')
    return element_of(names[0]), element_of(names[-1])


def _sizes(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, tuple | list) else (given, 1)


@checked(BuildError)
@frozen(slots=False)
class WarpgroupMma:
    """C[M, N] += A[M, K] @ B[N, K].T for a `shape` of (M, N, K), shared by `warpgroups` along M and along N.

    `types` is the element of A and B, such as "bf16", or one for each, such as "e4m3.e5m2". A warpgroup takes a
    multiple of 64 rows, and up to 256 columns. The accumulator is f32, or s32 for integers, unless `accumulator` says
    "f16".
    """

    types: tuple[Element, Element] = field(converter=_pair)
    shape: tuple[int, ...] = field(converter=_sizes)
    warpgroups: tuple[int, ...] = field(default=(1, 1), converter=_sizes)
    accumulator: Any = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        names = {element.name for element in self.types}
        if not (totals := next((each for inputs, each in _FAMILIES.items() if names <= set(inputs)), ())):
            choices = "; ".join(" and ".join(inputs) for inputs in _FAMILIES)
            raise BuildError(f"wgmma cannot multiply {self.types[0]} by {self.types[1]}. It takes: {choices}.")
        object.__setattr__(self, "accumulator", element_of(self.accumulator or totals[0]))
        if self.accumulator.name not in totals:
            raise BuildError(f"wgmma adds {self.types[0]} in {' or '.join(totals)}, not in {self.accumulator}.")
        sizes = *self.shape, *self.warpgroups
        if (len(self.shape), len(self.warpgroups)) != (3, 2) or not all(is_static(n) and n > 0 for n in sizes):
            raise BuildError(
                "A WarpgroupMma takes a constant shape (M, N, K) and warpgroups along (M, N), all from 1 up; "
                f"not {self.shape} and {self.warpgroups}."
            )
        unit = 2 * _COLUMN_UNIT if totals == ("s32",) and self.columns >= 32 else _COLUMN_UNIT
        least = ROWS * self.warpgroups[0], unit * self.warpgroups[1], self.depth
        if any(size % each for size, each in zip(self.shape, least, strict=True)) or self.columns > WIDEST:
            raise BuildError(
                f"With {self.warpgroups} warpgroups of {self.types[0]}, the shape must be a multiple of {least}, and N "
                f"at most {WIDEST * self.warpgroups[1]}; not {self.shape}."
            )

    @property
    def threads(self) -> int:
        return WARPGROUP * self.warpgroups[0] * self.warpgroups[1]

    @property
    def rows(self) -> int:
        """The rows of one warpgroup."""
        return self.shape[0] // self.warpgroups[0]

    @property
    def columns(self) -> int:
        """The columns of one warpgroup."""
        return self.shape[1] // self.warpgroups[1]

    @property
    def depth(self) -> int:
        """The K of one instruction."""
        return 8 * _STEP_BYTES // self.types[0].ptx.bits

    def _partition(self, layout: Layout, width: int, extent: int, parts: int, name: str) -> Partition:
        """A warp's `layout` of 16 rows by `width`, repeated across its share of `extent` and then down its blocks."""
        atom = Partition.of(layout, (_WARP_ROWS, width))
        group, warp = np.divmod(np.arange(self.threads // WARP_SIZE), WARPGROUP // WARP_SIZE)
        across, down = np.divmod(group, self.warpgroups[0])
        warps = np.stack([down * self.rows + warp * _WARP_ROWS, across % parts * (extent // parts)], axis=1)
        corners = np.indices((self.rows // ROWS, extent // parts // width)).reshape(2, -1).T * (ROWS, width)
        threads, values = warps[:, None] + atom.threads, corners[:, None] + atom.values
        return Partition((self.shape[0], extent), threads.reshape(-1, 2), values.reshape(-1, 2), name=name)

    @cached_property
    def a(self) -> Partition:
        """The partition of an A that is held in registers."""
        layout = fragments.operand(_WARP_ROWS, self.depth, 32 // self.types[0].ptx.bits)
        return self._partition(layout, self.depth, self.shape[2], 1, "operand A")

    @cached_property
    def c(self) -> Partition:
        """The partition of the accumulator."""
        layout = fragments.accumulator(_WARP_ROWS)
        return self._partition(layout, _COLUMN_UNIT, self.shape[1], self.warpgroups[1], "an accumulator")

    def get_slice(self, k: Builder, thread: Reg[u32] | None = None) -> "ThreadWgmma":
        """The part of the thread with that number, by default `k.tid.x`."""
        k.require("wgmma.fence.sync.aligned")
        place = Thread(k, self.threads, thread)
        return ThreadWgmma(place, self, uniform(k, place.index // WARPGROUP) if self.threads > WARPGROUP else 0)


def matrix_layout(tile: SharedTile) -> tuple[int, int, bool]:
    """How a tensor core reads a tile of [rows, K]: its swizzle, the bytes between panels, and if it is transposed."""
    transposed = not tile.layout.tma_swizzle
    stored = tile.T if transposed else tile
    if not (span := stored.layout.tma_swizzle):
        raise BuildError(
            f"A tensor core reads swizzled panels of 32, 64 or 128 bytes, which {tile.layout} has not; "
            "use SharedLayout.panels."
        )
    (top, left), width = stored.origin, 8 * span // stored.layout.bits
    inside_one_panel = left // width == (left + stored.shape[1] - 1) // width
    if top % SWIZZLE_ROWS or left % (
        width if transposed and not inside_one_panel else 8 * _STEP_BYTES // tile.layout.bits
    ):
        raise BuildError(
            f"A tensor core cannot start reading at {stored.origin} of {stored.layout}; cut the tile at a multiple of "
            f"{SWIZZLE_ROWS} rows, and of {span if transposed else _STEP_BYTES} bytes in a row."
        )
    return span, stored.layout.shape[0] * span, transposed


@checked(BuildError)
@frozen
class ThreadWgmma:
    """A thread's part of a `WarpgroupMma`. All 128 threads of a warpgroup must make each call together.

    An operand in shared memory has a layout from `SharedLayout.panels`. One of 16 bits may be stored with K down its
    columns: pass its `.T`.
    """

    _thread: Thread
    tiled: WarpgroupMma
    _group: Index

    def load(self, partition: Partition, tile: Tile) -> Fragment:
        """Load a fragment from shared or global memory, in a partition such as `tiled.a`."""
        return load(self._thread, partition, tile)

    def full(self, partition: Partition, element: Any, value: float) -> Fragment:
        """A fragment with one value everywhere."""
        return Fragment.full(self._thread, partition, element_of(element), value)

    def zeros(self) -> Fragment:
        """An accumulator that can be assigned to."""
        return self.full(self.tiled.c, self.tiled.accumulator, 0).var("accumulator")

    def _descriptors(self, tile: Any, axis: int) -> tuple[Callable[[int, int], Reg[u64]], bool]:
        """For A (axis 0) or B: the descriptor at a row and a depth of this warpgroup's share, and if transposed."""
        k, tiled, name = self._thread.k, self.tiled, "AB"[axis]
        shape, element = (tiled.shape[axis], tiled.shape[2]), tiled.types[axis]
        if not isinstance(tile, SharedTile) or tile.shape != shape or tile.element.ptx is not element.ptx:
            flipped = isinstance(tile, SharedTile) and tile.shape == shape[::-1] != shape
            way_out = "pass its .T" if flipped else "cut that out with local_tile or a slice"
            raise BuildError(
                f"{name} must be a shared tile of {shape[0]}x{shape[1]} in {element}, not {tile}; {way_out}."
            )
        if (parts := tiled.warpgroups[axis]) > 1:
            numbering = Layout(tiled.warpgroups, ((1, 0), (0, 1))[axis])
            part = self._group if parts * WARPGROUP == tiled.threads else numbering(self._group)
            tile = tile.local_tile((shape[0] // parts, shape[1]), (part, None))
        span, panel_bytes, transposed = matrix_layout(tile)
        if transposed and tile.layout.bits != 16:
            raise BuildError(f"wgmma transposes only f16 and bf16; store {name} with K along its rows.")
        # In units of 16 bytes: the start, the step between panels, and the step between eights of rows.
        low = k.bfe(tile.pointer.address, 4, 14) + ((panel_bytes >> 4 if transposed else 1) << 16)
        high = k.mov(u32, SWIZZLE_ROWS * span >> 4 | _SWIZZLE_CODES[span] << 30)
        first = k.pack([low, high]).view(u64)

        def at(row: int, depth: int) -> Reg[u64]:
            offset = tile.layout.byte_offset(tile.origin[0] + row, tile.origin[1] + depth)
            return first + (offset >> 4)

        return at, transposed

    def _registers(self, fragment: Fragment, partition: Partition, element: Element) -> Fragment:
        if not fragment.partition.find(partition):
            raise BuildError(f"Expected {partition}, but this is {fragment.partition}; load it in this product's own.")
        if fragment.element.ptx is not element.ptx or fragment.element.bits != element.bits:
            raise BuildError(f"{partition} must be in {element}, not in {fragment.element}; convert it with to.")
        return fragment.retile(partition)

    def start(
        self, c: Fragment, a: SharedTile | Fragment, b: SharedTile, *, add: bool | Reg[pred] = True, commit: bool = True
    ) -> None:
        """Begin `c += a @ b.T` in the background, or `c = a @ b.T` where `add` is false.

        Until `wait` says that it is done, leave `c` alone, and the operands unchanged. Each call is a group for `wait`
        to count; with `commit=False` it joins the next call's group.
        """
        k: Any = self._thread.k
        tiled, blocks, steps = self.tiled, self.tiled.rows // ROWS, self.tiled.shape[2] // self.tiled.depth
        totals: list[Any] = list(self._registers(c, tiled.c, tiled.accumulator).variables())
        if tiled.accumulator.ptx is f16:
            totals = [Var(vector(f16, 2), word._name, word._region) for word in totals]  # `view` would copy them.
        right, transposed = self._descriptors(b, 1)
        options: dict[str, Any] = {"trans_b": 1} if transposed else {}
        if isinstance(a, Fragment):
            words = chunks(self._registers(a, tiled.a, tiled.types[0]).registers, 4)
            lefts: list[Any] = [list(each) for each in words]
        else:
            left, transposed = self._descriptors(a, 0)
            lefts = [left(block * ROWS, step * tiled.depth) for block in range(blocks) for step in range(steps)]
            options |= {"trans_a": 1} if transposed else {}
        shape, types = f"m{ROWS}n{tiled.columns}k{tiled.depth}", tuple(element.ptx.__name__ for element in tiled.types)
        rights = [right(0, step * tiled.depth) for step in range(steps)]
        k.wgmma_fence()
        for step in range(steps):
            for block, own in enumerate(chunks(totals, len(totals) // blocks)):
                k.wgmma_mma_async(
                    shape, own, lefts[block * steps + step], rights[step], step > 0 or add, types=types, **options
                )
        if commit:
            k.wgmma_commit_group()

    def wait(self, pending: int = 0) -> None:
        """Wait until only the latest `pending` groups are still running."""
        self._thread.k.wgmma_wait_group(pending)

    def accumulate(self, c: Fragment, a: SharedTile | Fragment, b: SharedTile) -> None:
        """`c += a @ b.T`: `start`, and then `wait` for it."""
        self.start(c, a, b)
        self.wait()

    def product(self, a: SharedTile | Fragment, b: SharedTile, c: Fragment | None = None) -> Fragment:
        """Return `a @ b.T + c`, having waited for it."""
        tiled = self.tiled
        result = self.zeros() if c is None else self._registers(c, tiled.c, tiled.accumulator).var("accumulator")
        self.start(result, a, b, add=c is not None)
        self.wait()
        return evolve(result, registers=tuple(variable.get() for variable in result.variables()))

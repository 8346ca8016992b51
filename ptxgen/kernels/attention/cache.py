"""The cache of keys and values, contiguous or paged, and the ring in shared memory that its tiles stream through."""

from typing import Any, NamedTuple

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import u8, u32, u64
from ptxgen.kernels.attention.arguments import Given
from ptxgen.kernels.attention.options import SCALE_GROUP, Options
from ptxgen.kernels.attention.rows import RowCopy, Source, tile_layout
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import Index, ceil_div, is_static
from ptxgen.tiles.fragment import Fragment
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SharedLayout

STAGES = 2
_NO_PAGE = 2**32 - 1


class Plane(NamedTuple):
    """One head of one of the cache's arrays. In a contiguous cache it is of one sequence too. Strides are in bytes."""

    start: Ptr[u8]
    token_stride: Index
    page_stride: Reg[u32] | None

    @classmethod
    def of(cls, k: Builder, given: Given, name: str, head: Reg[u32], sequence: Reg[u32] | None) -> "Plane":
        start = given[name].view(u8) + k.cvt(u64, head) * given[f"{name}_head_stride"]
        if sequence is not None and f"{name}_batch_stride" in given:
            start = start + k.cvt(u64, sequence) * given[f"{name}_batch_stride"]
        return cls(start, given[f"{name}_token_stride"], given.get(f"{name}_page_stride"))

    def row(self, token: Reg[u32], page: Reg[u32] | None = None) -> Ptr[u8]:
        start = self.start if page is None or self.page_stride is None else self.start.row(page, self.page_stride)
        return start.row(token, self.token_stride)


class Stored(NamedTuple):
    """A tile of keys or of values as the cache stores them, with NVFP4's block scales."""

    codes: SharedTile
    scales: SharedTile | None = None

    def columns(self, start: int, end: int) -> "Stored":
        scales = self.scales and self.scales[:, start // SCALE_GROUP : end // SCALE_GROUP]
        return Stored(self.codes[:, start:end], scales)

    def unpacked(self, codes: Fragment, dtype: str) -> Fragment:
        """A fragment that was loaded from `self.codes`, in `dtype`, which holds each product with its scale exactly."""
        wide = codes.to(dtype)
        return wide * wide.load_matching(self.scales).to(dtype) if self.scales else wide


def stage_layouts(options: Options, rows: int) -> list[SharedLayout]:
    """The layout of a tile of each of `options.planes`."""
    groups = options.head // SCALE_GROUP
    scales = SharedLayout("e4m3", Layout((rows, groups), (groups, 1)))
    return ([tile_layout(options.stored, rows, options.head)] * 2 + [scales] * 2)[: len(options.planes)]


def _room(layout: SharedLayout) -> int:
    return layout.nbytes + -layout.nbytes % 128


def ring_bytes(options: Options, rows: int) -> int:
    return STAGES * sum(map(_room, stage_layouts(options, rows)))


class CacheReader:
    """Copies tiles of one sequence's keys and values, for one head, into shared memory by `cp.async`.

    Rows from `end` on are never read. They become zeros, and so do rows whose page number is out of range.
    """

    def __init__(
        self,
        k: Builder,
        options: Options,
        given: Given,
        layouts: list[SharedLayout],
        team: tuple[int, Reg[u32]],
        source: tuple[Reg[u32], Reg[u32]],
        end: Reg[u32],
    ) -> None:
        """`team` is the number of threads and this one's place among them; `source` the sequence and the head."""
        (sequence, head), self._k, self._page_size, self._end = source, k, options.page_size, end
        self._copy = RowCopy(k, layouts[0].shape[0], options.row_bytes, *team)
        aligns = options.align, options.scale_align
        copiers = [self._copy.copier(layout, align) for layout, align in zip(layouts[::2], aligns, strict=False)]
        self._copiers, self._planes = [copier for copier in copiers for _ in "kv"], []
        for name, copier in zip(options.planes, self._copiers, strict=True):
            plane = Plane.of(k, given, name, head, sequence)
            self._planes.append(plane._replace(start=plane.start + copier.column))
        if self._page_size:
            self._table = given["block_table"] + k.mul_wide(sequence, given["capacity"] // self._page_size)
            turns = ceil_div(len(self._copy.numbers), self._copy.across)
            self._page_count, self._pages = given["pages"], k.vars(u32, turns, _NO_PAGE)

    def look_up(self, start: Reg[u32]) -> None:
        """Load the page numbers of the tile at key `start`. Doing that a step ahead hides the table's latency.

        The lanes that copy the same rows look up one each.
        """
        copy = self._copy
        if self._page_size:
            own = start + copy.first + copy.place * copy.numbers.step
            for page, row in zip(self._pages, copy.numbers[:: copy.across], strict=True):
                key = own + row
                page.set(_NO_PAGE)
                self._k.ld(self._table + key // self._page_size, out=page, when=key < self._end)

    def fetch(self, start: Reg[u32], tiles: dict[int, SharedTile]) -> None:
        """Start copying the tile at key `start`, the last that was looked up, for the planes with these numbers."""
        first, rows = start + self._copy.first, self._copy.numbers
        if self._page_size:
            across, segments = self._copy.across, WARP_SIZE - self._copy.across << 8 | WARP_SIZE - 1
            pages = [self._k.shfl("idx", self._pages[n // across], n % across, segments) for n in range(len(rows))]
            exists = [page < self._page_count for page in pages]
            tokens = [(first + row) % self._page_size for row in rows]
        else:
            exists = [first + row < self._end for row in rows]
        for number, tile in tiles.items():
            plane = self._planes[number]
            if self._page_size:
                places = list(map(plane.row, tokens, pages))
            elif is_static(stride := plane.token_stride):
                top = plane.row(first)
                places = [top + row * stride for row in rows]
            else:
                places = [plane.row(first + row) for row in rows]
            sources: list[Source] = list(zip(places, exists, strict=True))
            self._copiers[number].fetch(sources, tile)


class CacheRing:
    """Two stages of keys and values in `memory`, which the threads that read them also fill.

    Making it starts the copies of the tiles at key `first` and `step` keys on. The caller places the barriers.
    """

    def __init__(
        self, k: Builder, reader: CacheReader, layouts: list[SharedLayout], memory: Ptr[u8], first: Reg[u32], step: int
    ) -> None:
        self._k, self._reader, self._layouts, self._step = k, reader, layouts, step
        size = sum(map(_room, layouts))
        self._stage, self._both = k.var(memory, name="stage"), memory.address * 2 + size
        self._next = k.var(u32, first, name="key_to_copy")
        reader.look_up(first)
        for _ in range(STAGES):
            self.refill()

    def _tiles(self) -> list[SharedTile]:
        stage: Any = self._stage.get()
        starts = (sum(map(_room, self._layouts[:number])) for number in range(len(self._layouts)))
        return [SharedTile(stage + at, each, each.shape) for each, at in zip(self._layouts, starts, strict=True)]

    @property
    def tiles(self) -> tuple[Stored, Stored]:
        """The keys and the values of the current stage."""
        tiles = self._tiles()
        return Stored(*tiles[0::2]), Stored(*tiles[1::2])

    def refill(self) -> None:
        """Start the next copy into the current stage, which no thread may be reading, and turn to the other stage."""
        k = self._k
        self._reader.fetch(self._next.get(), dict(enumerate(self._tiles())))
        k.cp_async_commit_group()
        self._next += self._step
        self._reader.look_up(self._next.get())
        self._stage.set(k.pointer(u8, self._both - self._stage.address, "shared"))

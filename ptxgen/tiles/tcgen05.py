"""Products of tiles on `tcgen05`, the tensor-core instructions of the sm_100 and sm_110 families."""

from collections.abc import Callable, Sequence
from typing import Any

from attrs import field, frozen
from attrs.converters import optional

from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.formats.elements import Element
from ptxgen.isa.descriptors import TENSOR_LANES
from ptxgen.isa.types import pred, u32, u64
from ptxgen.layout.nested import ceil_div, is_static
from ptxgen.layout.scales import ATOM, ATOM_COLUMNS, ATOM_ROWS, BAND
from ptxgen.signatures import checked
from ptxgen.tiles.elements import element_of
from ptxgen.tiles.partition import Shape
from ptxgen.tiles.ring import commit
from ptxgen.tiles.shared import SharedTile
from ptxgen.tiles.shared_layout import SWIZZLE_ROWS, SharedLayout
from ptxgen.tiles.tensor_memory import TensorMemory, TensorMemoryTile
from ptxgen.tiles.wgmma import WIDEST, _pair, _sizes, matrix_layout

_STEP_BYTES = 32
_KINDS = {
    (("f16",), None): "f16",
    (("bf16",), None): "f16",
    (("tf32",), None): "tf32",
    (("e4m3", "e5m2"), None): "f8f6f4",
    (("s8", "u8"), None): "i8",
    (("e4m3", "e5m2"), "ue8m0"): "mxf8f6f4",
    (("e2m1",), "ue8m0"): "mxf4",
    (("e2m1",), "ue4m3"): "mxf4nvf4",
}
"""For the inputs that can be multiplied with each other, and the type of their block scales: the kind of MMA."""
_ATOM_CELLS = ATOM_ROWS // BAND
"""The columns of tensor memory that one atom of interleaved scales takes."""
_ATOM_ROW_BYTES = ATOM.size // BAND
_WITH_SCALE_VEC = "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.scale_vec::4X"

Descriptors = Callable[[int], Reg[u64]]
"""From an offset in bytes to the descriptor of the matrix that starts there."""


@checked(BuildError)
@frozen
class Tcgen05Mma:
    """C[M, N] += A[M, K] @ B[N, K].T for a `shape` of (M, N, K), issued by one thread, with C in tensor memory.

    M is 128 for one block, or 256 for a pair of blocks. Each block of a pair holds 128 rows of A and of C, and half of
    the rows of B. `types` is the element of A and B, such as "bf16", or one for each, such as "e4m3.e5m2". `scales` is
    the type of their block scales: "ue8m0" for each 32 values of fp8 or e2m1, or "ue4m3" for each 16 of e2m1.
    """

    types: tuple[Element, Element] = field(converter=_pair)
    shape: tuple[int, ...] = field(converter=_sizes)
    scales: Element | None = field(default=None, kw_only=True, converter=optional(element_of))

    def __attrs_post_init__(self) -> None:
        if not self.kind:
            choices = "; ".join(" and ".join(inputs) + f" with {scales}" * bool(scales) for inputs, scales in _KINDS)
            scaled = f" with {self.scales} scales" * bool(self.scales)
            raise BuildError(
                f"tcgen05 cannot multiply {self.types[0]} by {self.types[1]}{scaled}. It takes: {choices}."
            )
        if len(self.shape) != 3 or not all(is_static(n) and n > 0 for n in self.shape):
            raise BuildError(f"A Tcgen05Mma takes a constant shape (M, N, K), all from 1 up; not {self.shape}.")
        m, n, depth = self.shape
        across, deep = (ATOM_ROWS, ATOM_COLUMNS * self.group) if self.scales else (16 * self.blocks, self.depth)
        if m not in (TENSOR_LANES, 2 * TENSOR_LANES) or n % across or n > WIDEST or depth % deep:
            raise BuildError(
                f"For these types, M is 128 or 256, N a multiple of {across} up to {WIDEST}, and K a multiple of "
                f"{deep}; not {self.shape}."
            )

    @property
    def kind(self) -> str:
        """The `.kind` of the instruction."""
        names, scales = {element.name for element in self.types}, self.scales and self.scales.name
        return next((kind for (inputs, of), kind in _KINDS.items() if names <= set(inputs) and of == scales), "")

    @property
    def pair(self) -> bool:
        """Whether two blocks share the product."""
        return self.shape[0] > TENSOR_LANES

    @property
    def blocks(self) -> int:
        """The number of blocks that share the product."""
        return 1 + self.pair

    @property
    def depth(self) -> int:
        """The K of one instruction."""
        return 8 * _STEP_BYTES // self.types[0].ptx.bits if self.types[0].bits >= 8 else 2 * _STEP_BYTES

    @property
    def group(self) -> int:
        """The number of values along K that share a block scale; 0 without scales."""
        return {"ue4m3": 16, "ue8m0": 32}[self.scales.name] if self.scales else 0

    @property
    def accumulator(self) -> Element:
        """The element of C: f32, or s32 for integers."""
        return element_of("s32" if self.kind == "i8" else "f32")

    @property
    def tile(self) -> Shape:
        """The shape of one block's part of C."""
        return TENSOR_LANES, self.shape[1]

    @property
    def layouts(self) -> list[SharedLayout]:
        """One block's tiles in shared memory: A and B, and with scales those of A and of the whole of B."""
        _, n, depth = self.shape
        a, b = zip(self.types, (TENSOR_LANES, n // self.blocks), strict=True)
        values = [SharedLayout.panels(element, (rows, depth)) for element, rows in (a, b)]
        scaled = self.tile if self.scales else ()
        return values + [SharedLayout.scales(self.scales, (rows, depth // self.group)) for rows in scaled]

    @property
    def scale_columns(self) -> int:
        """The number of columns of tensor memory that the scales of A and B take."""
        return sum(layout.nbytes // ATOM.size * _ATOM_CELLS for layout in self.layouts[2:])

    def get_slice(self, memory: TensorMemory) -> "ThreadTcgen05":
        """Return the issuing thread's side of the product. That allocates the scales' columns in `memory`."""
        if memory.pair != self.pair:
            raise BuildError(f"A product with M = {self.shape[0]} needs TensorMemory(k, pair={self.pair}).")
        staging = memory.allocate(u32, (TENSOR_LANES, self.scale_columns)).pointer if self.scales else None
        return ThreadTcgen05(memory._k, self, staging)


@checked(BuildError)
@frozen
class ThreadTcgen05:
    """The side of a `Tcgen05Mma` that one thread issues. In a pair, that is a thread of the block with the even rank.

    An operand in shared memory has a layout from `SharedLayout.panels`. One of 8 or 16 bits may be stored with K down
    its columns: pass its `.T`.
    """

    _k: Builder
    tiled: Tcgen05Mma
    _staging: Ptr[Any] | None

    @property
    def rank(self) -> Reg[u32]:
        """This block's place in its pair: 0 for the one that issues the MMAs, and for a block on its own."""
        return self._k.special("%cluster_ctarank") & 1 if self.tiled.pair else self._k.mov(u32, 0)

    def _descriptors(self, pointer: Ptr[Any], **fields: Any) -> Descriptors:
        k = self._k
        low, high = k.unpack(k.tcgen05_matrix_descriptor(pointer, **fields), u32)
        return lambda offset: k.pack([low + (offset >> 4), high]).view(u64)

    def _operand(self, tile: Any, axis: int) -> tuple[list[Any], bool]:
        """Return A (axis 0) or B as each instruction takes it, and whether it is transposed."""
        tiled, name = self.tiled, "AB"[axis]
        wanted, steps = tiled.layouts[axis], range(0, tiled.shape[2], tiled.depth)
        is_placed = isinstance(tile, SharedTile) or (isinstance(tile, TensorMemoryTile) and not axis)
        if not is_placed or tile.shape != wanted.shape or tile.element.ptx is not wanted.element.ptx:
            places = "shared memory" if axis else "shared or tensor memory"
            raise BuildError(
                f"{name} must be a tile of {wanted.shape[0]}x{wanted.shape[1]} in {wanted.element} in {places}, "
                f"not {tile}; see the product's `layouts`."
            )
        if isinstance(tile, TensorMemoryTile):
            return [tile.columns(step, tiled.depth).pointer for step in steps], False
        span, panel_bytes, transposed = matrix_layout(tile)
        if transposed and tile.layout.bits not in (8, 16):
            raise BuildError(f"Only tiles of 8 and 16 bits can be transposed; store {name} with K along its rows.")
        leading = panel_bytes if transposed else 16
        at = self._descriptors(tile.pointer, stride=SWIZZLE_ROWS * span, leading=leading, swizzle=span)
        return [at(tile.layout.byte_offset(tile.origin[0], tile.origin[1] + step)) for step in steps], transposed

    def _scale_copies(self, scales: Sequence[SharedTile]) -> list[Callable[[int], Ptr[Any]]]:
        """Return, for A and B, a function that copies a column of atoms to tensor memory and gives its address."""
        layouts, k = self.tiled.layouts[2:], self._k
        if [(tile.layout, tile.shape) for tile in scales] != [(layout, layout.shape) for layout in layouts]:
            wanted = "the whole tiles of the product's layouts[2:]" if layouts else "nothing"
            raise BuildError(f"This product takes {wanted} as its scales, not {list(scales)}.")

        def copier(tile: SharedTile, first: int) -> Callable[[int], Ptr[Any]]:
            at, down = (
                self._descriptors(tile.pointer, stride=SWIZZLE_ROWS * _ATOM_ROW_BYTES),
                tile.shape[0] // ATOM_ROWS,
            )

            def copy(atom: int) -> Ptr[Any]:
                assert self._staging
                start, group = self._staging + first + atom * down * _ATOM_CELLS, self._group
                for row in range(down):
                    source = at(tile.layout.byte_offset(row * ATOM_ROWS, atom * ATOM_COLUMNS))
                    k.tcgen05_cp("32x128b", start + row * _ATOM_CELLS, source, cta_group=group)
                return start

            return copy

        of_a = ceil_div(layouts[0].nbytes, ATOM.size) * _ATOM_CELLS if layouts else 0
        return [copier(tile, first) for tile, first in zip(scales, (0, of_a), strict=False)]

    @property
    def _group(self) -> Any:
        return self.tiled.blocks

    def start(
        self,
        c: TensorMemoryTile,
        a: SharedTile | TensorMemoryTile,
        b: SharedTile,
        *scales: SharedTile,
        add: bool | Reg[pred] = True,
    ) -> None:
        """Begin `c += a @ b.T` in the background, or `c = a @ b.T` where `add` is false.

        A block-scaled product also takes the scales of A and of B, in shared memory. Leave `c` alone, and the operands
        unchanged, until a `commit` has signalled. The release of a ring with `consumers=0` is such a commit.
        """
        k: Any = self._k
        tiled = self.tiled
        if c.shape != tiled.tile or c.element != tiled.accumulator:
            raise BuildError(f"C must be {tiled.tile[0]}x{tiled.tile[1]} in {tiled.accumulator}, not {c}.")
        (lefts, transpose_a), (rights, transpose_b) = self._operand(a, 0), self._operand(b, 1)
        copies, places = self._scale_copies(scales), list[Ptr[Any]]()
        fields = {"m": tiled.shape[0], "n": tiled.shape[1], "types": tiled.types, "scale_type": tiled.scales}
        fields |= {"transpose_a": transpose_a, "transpose_b": transpose_b}
        options: dict[str, Any] = {"kind": tiled.kind, "cta_group": tiled.blocks}
        if tiled.kind == "mxf4nvf4":  # The older spelling loads on older drivers, but the family targets lack it.
            options |= {"scale_vec": "4X"} if k.has(_WITH_SCALE_VEC) else {"block": 16}
        for step, (left, right) in enumerate(zip(lefts, rights, strict=True)):
            atom, byte = divmod(step * tiled.depth // tiled.group if copies else 0, ATOM_COLUMNS)
            places = places if byte else [copy(atom) for copy in copies]
            descriptor = k.tcgen05_instruction_descriptor(tiled.kind, scale_a_id=byte, scale_b_id=byte, **fields)
            k.tcgen05_mma(c.pointer, left, right, descriptor, *places, step > 0 or add, **options)

    def commit(self, barrier: Ptr[u64]) -> None:
        """Arrive on an mbarrier once every product that this thread has started is done; in a pair, in both blocks."""
        commit(self._k, barrier, pair=self.tiled.pair)

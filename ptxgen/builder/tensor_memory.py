"""The operands of `tcgen05`: addresses in tensor memory, and descriptors from named fields."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from ptxgen.builder.calls.instructions import Instructions
from ptxgen.builder.pointers import Ptr, require_pointer
from ptxgen.builder.scalar import Scalars
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError
from ptxgen.isa.descriptors import (
    LANE_SHIFT,
    OFFSET_LIMIT,
    TENSOR_COLUMNS,
    TENSOR_LANES,
    DescriptorError,
    MatrixDescriptor,
    MmaDescriptor,
)
from ptxgen.isa.types import b8, u32, u64

TCGEN05 = "tcgen05.wait::ld.sync.aligned"
"""An instruction that every target with tensor memory has."""

Kind = Literal["f16", "tf32", "f8f6f4", "i8", "mxf8f6f4", "mxf4", "mxf4nvf4"]


@contextmanager
def _checking(call: str) -> Iterator[None]:
    try:
        yield
    except DescriptorError as error:
        raise BuildError(f"In k.{call}, {error}.") from None


class TensorMemoryOperands(Scalars, Instructions):
    def tmem(self, address: Reg[u32] | int, *, lane: Reg[u32] | int = 0, column: Reg[u32] | int = 0) -> Ptr[b8]:
        """Return a pointer into tensor memory, `lane` lanes and `column` columns on from an address.

        The address is the one that `tcgen05_alloc` has written. Adding a number to the pointer moves it by columns.
        """
        self.require(TCGEN05)
        for name, value, limit in (("lane", lane, TENSOR_LANES), ("column", column, TENSOR_COLUMNS)):
            if not isinstance(value, Reg) and value not in range(limit):
                raise BuildError(f"A {name} of tensor memory is a u32 register or 0 to {limit - 1}, not {value!r}.")
        return Ptr(b8, "tmem", self.mov(u32, address)) + lane * (1 << LANE_SHIFT) + column

    def tcgen05_matrix_descriptor(
        self,
        start: Ptr[Any],
        *,
        stride: int,
        leading: int = 16,
        swizzle: Literal[0, 32, 64, 128] = 0,
        atomicity: Literal[16, 32] = 16,
        base_offset: int = 0,
    ) -> Reg[u64]:
        """Return the descriptor of a matrix in shared memory, for `tcgen05_mma` and `tcgen05_cp`.

        All sizes are bytes. With K along the rows, `stride` is the distance from 8 rows to the next 8, and `leading`,
        which a swizzled matrix ignores, that from 16 bytes of a row to the next 16. Adding `n // 16` to a descriptor
        moves its start by `n` bytes.
        """
        self.require(TCGEN05)
        pointer = require_pointer(start, "shared").get()
        pointer._operand(self._emitter, 16, 16)
        with _checking("tcgen05_matrix_descriptor"):
            fields = {"swizzle": swizzle, "atomicity": atomicity, "base_offset": base_offset}
            bits = MatrixDescriptor(leading=leading, stride=stride, absolute_leading=False, **fields).encode()
        # A constant offset joins the other constants, so that the tiles of one stage share their arithmetic.
        offset = pointer._offset if pointer._offset in range(0, OFFSET_LIMIT, 16) else 0
        low = self.bfe(pointer.view(b8, -offset).address, 4, 14) + ((bits & 0xFFFFFFFF) + (offset >> 4))
        return self.pack([low, self.mov(u32, bits >> 32)]).view(u64)

    def tcgen05_instruction_descriptor(
        self,
        kind: Kind,
        *,
        m: int,
        n: int,
        types: Any,
        to: Any = None,
        scale_type: Any = None,
        scale_a_id: int = 0,
        scale_b_id: int = 0,
        transpose_a: bool = False,
        transpose_b: bool = False,
        negate_a: bool = False,
        negate_b: bool = False,
        saturate: bool = False,
        sparse: bool = False,
        selector: int = 0,
        max_shift: int = 0,
    ) -> int:
        """Return the instruction descriptor of a `tcgen05_mma`, a constant.

        `m` and `n` are the shape of the whole product, also on a pair of blocks. `types` is the type of A and B, or a
        pair of types. `to` is the accumulator's, by default f32, or s32 for integers. A block-scaled kind takes a
        `scale_type`, by default ue8m0, and finds its scales from byte `scale_a_id` and `scale_b_id` of their cells.
        """
        self.require(TCGEN05)
        names = [str(name) for name in (types if isinstance(types, tuple | list) else (types, types))]
        if len(names) != 2:
            raise BuildError(f"types is the type of A and B, or one for each; not {types!r}.")
        fields = MmaDescriptor(
            kind=kind,
            m=m,
            n=n,
            a=names[0],
            b=names[1],
            d=str(to or ("s32" if kind == "i8" else "f32")),
            scale_type=str(scale_type) if scale_type else "ue8m0" if str(kind).startswith("mx") else None,
            scale_a_id=scale_a_id,
            scale_b_id=scale_b_id,
            transpose_a=transpose_a,
            transpose_b=transpose_b,
            negate_a=negate_a,
            negate_b=negate_b,
            saturate=saturate,
            sparse=sparse,
            selector=selector,
            max_shift=max_shift,
        )
        with _checking("tcgen05_instruction_descriptor"):
            fields.check_fields()
        return fields.encode()

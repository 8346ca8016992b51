"""Tensor-core instructions and their loads."""

from collections.abc import Sequence
from typing import Any, Literal

from ptxgen.builder.base import Base
from ptxgen.builder.pointers import Ptr, require_pointer
from ptxgen.builder.values import Reg, Var, as_operand
from ptxgen.errors import BuildError
from ptxgen.isa.types import b32, f32, u16

Element = Literal["e2m1", "e4m3", "e5m2"]


class Matrices(Base):
    def ldmatrix(
        self, row: Ptr[Any], count: Literal[1, 2, 4], *, trans: bool = False, out: Sequence[Var[b32]] | None = None
    ) -> tuple[Reg[b32], ...]:
        """Load `count` matrices of eight 16-byte rows; lane `8 * i + r` points to row `r` of matrix `i`."""
        if count not in (1, 2, 4):
            raise BuildError(f"ldmatrix loads 1, 2 or 4 matrices, not {count!r}.")
        results = self._results(b32, count, out)
        spelling = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * trans}.shared.b16"
        self._emitter.emit(spelling, results, require_pointer(row, "shared")._operand())
        return results

    def mma(
        self,
        shape: Literal["m16n8k64", "m16n8k32"],
        a: Sequence[Reg[b32]],
        b: Sequence[Reg[b32]],
        c: Sequence[Reg[f32] | float],
        *,
        kind: Literal["mxf4nvf4", "mxf8f6f4"],
        types: tuple[Element, Element],
        scale_vec: Literal["1X", "2X", "4X"],
        scale_type: Literal["ue4m3", "ue8m0"],
        scale_a: Reg[b32],
        scale_b: Reg[b32],
        select_a: tuple[int, int] = (0, 0),
        select_b: tuple[int, int] = (0, 0),
        out: Sequence[Var[f32]] | None = None,
    ) -> tuple[Reg[f32], ...]:
        """A block-scaled `mma.sync`. A selector is (byte id, thread id); `out=c` accumulates in place."""
        results = self._results(f32, 4, out)
        self._emitter.emit(
            f"mma.sync.aligned.{shape}.row.col.kind::{kind}.block_scale.scale_vec::{scale_vec}"
            f".f32.{'.'.join(types)}.f32.{scale_type}",
            results,
            a,
            b,
            [as_operand(value, f32) for value in c],
            scale_a,
            [as_operand(value, u16) for value in select_a],
            scale_b,
            [as_operand(value, u16) for value in select_b],
        )
        return results

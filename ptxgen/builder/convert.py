"""`cvt`: the table supplies whichever qualifiers the caller leaves out."""

from functools import cache
from typing import Any, Literal, overload

from ptxgen.builder.base import Base
from ptxgen.builder.values import Reg, T, as_operand, compute, type_of
from ptxgen.errors import UnsupportedError
from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Value
from ptxgen.isa.table import table
from ptxgen.isa.types import b8, b16, bf16x2, f16x2, f32

Rounding = Literal["rn", "rni", "rzi", "rmi", "rpi"]
Fp8Pair = Literal["e4m3x2", "e5m2x2"]
_Float = Reg[f32] | float


@cache
def _conversion(to: str, source: str, rounding: str | None, relu: bool) -> Variant:
    conversions = [variant for variant, *_ in table().values() if variant.opcode == "cvt"]
    between = [variant for variant in conversions if variant.qualifiers[-2:] == (to, source)]
    # A float becomes an integer as it does in Python, toward zero.
    for wanted in [rounding] if rounding else [to, "rn", "rzi"]:
        for variant in between:
            if variant.qualifiers[0] == wanted and ("relu" in variant.qualifiers) == relu:
                return variant
    if between:
        spellings = ", ".join(variant.spelling for variant in between)
        raise UnsupportedError(f"No cvt from {source} to {to} has that rounding and relu. There are: {spellings}.")
    if reachable := dict.fromkeys(v.qualifiers[-2] for v in conversions if v.qualifiers[-1] == source):
        raise UnsupportedError(f"There is no cvt from {source} to {to}; {source} converts to {', '.join(reachable)}.")
    raise UnsupportedError(
        f'There is no cvt from {source}. Say what its bits are, with x.view(type) or, for a pair, source="e4m3x2".'
    )


class Conversions(Base):
    @overload
    def cvt(self, to: Fp8Pair, a: _Float, b: _Float, *, relu: bool = ...) -> Reg[b16]: ...
    @overload
    def cvt(self, to: Literal["e2m1x2"], a: _Float, b: _Float, *, relu: bool = ...) -> Reg[b8]: ...
    @overload
    def cvt(self, to: Literal["f16x2"], a: _Float, b: _Float, *, relu: bool = ...) -> Reg[f16x2]: ...
    @overload
    def cvt(self, to: Literal["bf16x2"], a: _Float, b: _Float, *, relu: bool = ...) -> Reg[bf16x2]: ...
    @overload
    def cvt(
        self, to: Literal["f16x2"], a: Reg[Any], *, source: Fp8Pair | Literal["e2m1x2"], relu: bool = ...
    ) -> Reg[f16x2]: ...
    @overload
    def cvt(self, to: type[T], a: Reg[Any], *, rounding: Rounding | None = ...) -> Reg[T]: ...
    @overload
    def cvt(self, to: str, a: Reg[Any], *, rounding: Rounding | None = ...) -> Reg[Any]: ...
    def cvt(
        self,
        to: Any,
        a: Any,
        b: Any = None,
        *,
        source: str | None = None,
        rounding: Rounding | None = None,
        relu: bool = False,
    ) -> Reg[Any]:
        """Convert `a`, or round `a` (upper half) and `b` into a packed pair. `source` names the format of a pair.

        Floats round to nearest even and to integers toward zero; fp8 and fp4 saturate.
        """
        sources = [a] if b is None else [as_operand(a, f32), as_operand(b, f32)]
        source = source or str(type_of(a) if b is None else f32)
        if b is None and source == str(to) == str(type_of(a)) and rounding is None:
            return a.get()
        variant = _conversion(str(to), source, rounding, relu)
        result = variant.results["d"]
        assert isinstance(result, Value)
        return compute(self._emitter, result.type, variant.spelling, *sources)

"""Choosing the steps from one float format to another."""

from collections.abc import Sequence
from typing import Any

from ptxgen.builder.convert import narrowing, widening
from ptxgen.builder.convert.bits import Emits, pairs, regroup, vector, word_of
from ptxgen.builder.values import Reg
from ptxgen.isa.table import find
from ptxgen.isa.types import Type, bf16, bf16x2, e2m1, e5m2, f16, f16x2, f32, u32, ue8m0

_Registers = Sequence[Reg[Any]]
_WIDE = (f32, f16, bf16)


class Route:
    """The conversion of `count` elements. Each step takes and returns registers with any number of lanes."""

    def __init__(self, k: Emits, count: int, source: Type, to: Type, rounding: str) -> None:
        self._k: Any = k
        self._count, self._rounding, self._name = count, rounding, f"{source} to {to}"

    def run(self, registers: _Registers, to: Type) -> _Registers:
        source = registers[0].type.element
        if source is to:
            return registers
        if source not in _WIDE:
            return self.run(self._widen(registers, source, to), to)
        if to not in _WIDE:
            return self._narrow(registers, source, to)
        return self._from_f32(registers, to) if source is f32 else self.run(self._to_f32(registers), to)

    def _has(self, spelling: str) -> bool:
        return bool(find(spelling)) and self._k.has(spelling)

    def _as(self, registers: _Registers, type_: Type) -> list[Reg[Any]]:
        return regroup(self._k, registers, type_, self._count)

    def _in_software(self) -> None:
        self._k._emitter.unit.fallbacks[self._name] = None

    def _to_f32(self, registers: _Registers) -> _Registers:
        k, type_ = self._k, registers[0].type
        if type_.element is f16 or (type_ is bf16 and self._has("cvt.f32.bf16")):
            return [k.cvt(f32, half) for half in self._as(registers, type_.element)]
        words = [pair.view(u32) for pair in self._as(registers, bf16x2)]  # A bf16 is the upper half of an f32.
        return [(words[i // 2] & 0xFFFF0000 if i % 2 else words[i // 2] << 16).view(f32) for i in range(self._count)]

    def _from_f32(self, values: _Registers, to: Type) -> _Registers:
        k = self._k
        if self._count > 1 and self._has(f"cvt.rn.{to}x2.f32"):
            return [k.cvt(vector(to, 2), high, low) for low, high in pairs(values)]
        if self._has(f"cvt.rn.{to}.f32"):
            return [k.cvt(to, value) for value in values]
        self._in_software()
        return narrowing.to_bf16(k, values)

    def _widen(self, registers: _Registers, source: Type, to: Type) -> _Registers:
        """Widen exactly, to pairs of whichever of f16 and bf16 is the better step toward `to`."""
        k = self._k
        for half in [bf16] if source is ue8m0 else [bf16, f16] if to in (bf16, ue8m0) else [f16]:
            if self._has(f"cvt.rn.{half}x2.{source}x2"):
                widened = [k.cvt(vector(half, 2), pair) for pair in self._as(registers, vector(source, 2))]
                return self._exactly_bf16(widened) if to is bf16 and half is f16 else widened
        self._in_software()
        if source is ue8m0 and self._count == 1:
            value = widening.ue8m0_to_f32(k, registers[0])
            if to is bf16:
                return k.unpack(value, bf16)[1:]
            return [(value.view(u32) & 0xFFFF0000).view(f32) if to is f32 else value]  # NaN has a bf16's bits.
        lanes, results = word_of(source).lanes, []
        half = bf16 if to in (bf16, ue8m0) and (source is e2m1 or self._has("fma.rn.bf16x2")) else f16
        for position, register in enumerate(self._as(registers, word_of(source))):
            word, count = register.view(u32), min(lanes, self._count - position * lanes)
            if source is ue8m0:
                results += widening.ue8m0_to_bf16(k, word, count)
            elif source is e5m2:
                results += widening.e5m2_to_f16(k, word, count, canonical=to is f16)
            elif source is e2m1 and half is bf16 and count > 4 and self._has("fma.rn.bf16x2"):
                results += widening.by_shifting(k, word, count)
            elif source is e2m1:
                results += widening.by_table(k, word, count, half)
            else:
                results += widening.by_scaling(k, word, count, source, half)
        return self._exactly_bf16(results) if to is bf16 and results[0].type is f16x2 else results

    def _exactly_bf16(self, halves: _Registers) -> _Registers:
        """Return pairs of f16 as pairs of bf16, without rounding, for values that bf16 holds exactly."""
        words = [value.view(u32) for value in self._to_f32(halves)]
        return [self._k.prmt(low, high, 0x7632).view(bf16x2) for low, high in pairs(words)]

    def _narrow(self, registers: _Registers, source: Type, to: Type) -> _Registers:
        k, pair = self._k, vector(to, 2)
        options = {"rounding": self._rounding, "satfinite": True}
        spelling = f"cvt.{self._rounding}.satfinite.{pair}"
        if source is not f32 and self._has(f"{spelling}.{source}x2"):
            return [k.cvt(pair, both, **options) for both in self._as(registers, vector(source, 2))]
        native = self._has(f"{spelling}.f32")
        in_pairs = not native and self._has("min.bf16x2") and (to, source) != (ue8m0, f16)
        if source is not f32:
            registers = self._as(registers, vector(source, 2)) if in_pairs else self._to_f32(registers)
        if native:
            return [k.cvt(pair, high, low, **options) for low, high in pairs(registers)]
        self._in_software()
        if to is ue8m0:
            words = narrowing.to_ue8m0(k, registers, up=self._rounding == "rp")
        elif source is f32 and in_pairs and self._count > 1:
            words = narrowing.to_narrow(k, narrowing.round_to_odd(k, registers), to, nans_are_positive=True)
        else:
            words = narrowing.to_narrow(k, registers, to, nans_are_positive=source is f16 and not in_pairs)
        return [word.view(word_of(to)) for word in words]

"""Emitting a call whose variant is known. A plan serves every call with the same qualifiers and operand types."""

from collections.abc import Callable, Sequence
from typing import Any

from ptxgen.builder.calls import vocabulary
from ptxgen.builder.calls.binding import Binding
from ptxgen.builder.calls.operands import Fit, is_list
from ptxgen.builder.calls.parameters import inputs
from ptxgen.builder.constants import bits_of, constant
from ptxgen.builder.emitter import Emitter
from ptxgen.builder.origin import caller
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg, Registers, Var, as_guard, assign, compute, fresh, how_to_get, use
from ptxgen.errors import BuildError
from ptxgen.ir import nodes
from ptxgen.isa.descriptors import DescriptorError, MmaDescriptor
from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Either, Memory, Name, Slot, Tensor, Value, Values
from ptxgen.isa.types import Type, is_integer, raw, u64

_Lower = Callable[[Emitter, Any], nodes.Operand]


class Plan:
    def __init__(self, binding: Binding, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        fit, variant = binding.fit, binding.fit.variant
        self._variant, self._spelling = variant, variant.spelling
        self._defaults = tuple(binding.defaults.values())
        # A call's values are laid out as its positional ones, its keywords' and the defaults.
        keys = [*range(len(args)), *kwargs, *((name,) for name in binding.defaults)]
        values = (*args, *kwargs.values(), *self._defaults)
        indices = {name: keys.index((name,) if at is None else at) for name, at in binding.arguments.items()}
        given = {name: values[index] for name, index in indices.items()}
        self._steps = [(indices[name], _lowering(fit, name, slot, given)) for name, slot in inputs(variant).items()]

        results = [] if vocabulary.accumulates(variant.name) else list(variant.results.values())
        self._result: Slot | None = results[0] if results else None
        slot = self._result
        parts = slot.items if isinstance(slot, Values | Either) else (slot,) if isinstance(slot, Value) else ()
        self._further = [extra for extra in results[1:] if isinstance(extra, Value)]
        """Single results after the first operand, as the extreme of `tcgen05.ld.red`. They come last in the tuple."""
        self._types = [fit.type_of(part) for part in (*parts, *self._further)]
        self._is_single = isinstance(slot, Value) and kwargs.get("vec") is None

    def emit(self, emitter: Emitter, values: tuple[Any, ...], when: Any, out: Any) -> Any:
        if self not in emitter.admitted:
            emitter.unit.need(self._variant.title, self._variant.needs)
            emitter.admitted.add(self)
        values += self._defaults
        operands: list[nodes.Operand] = []
        for index, lower in self._steps:  # Python 3.11 makes a call of each comprehension.
            value = values[index]
            operands.append(value._name if lower is use and value._region.open_in is emitter else lower(emitter, value))
        result: Any = None
        if out is None and when is None and self._is_single:
            type_ = self._types[0]
            result = Reg(type_, emitter.new_name(type_), emitter.region)
            operands.insert(0, result._name)
        elif self._result is not None or out is not None:
            result = self._results(emitter, operands, when, out)
        guard = None if when is None else as_guard(emitter, when)
        emitter.append(nodes.Instruction(self._spelling, tuple(operands), guard, 0, caller(3)))
        return result

    def _results(self, emitter: Emitter, operands: list[nodes.Operand], when: Any, out: Any) -> Any:
        if isinstance(self._result, Name) and out is None:
            operands.insert(0, "_")
            return None
        if out is not None:
            results = self._variables(out)
        elif when is None:
            results = [fresh(emitter, type_) for type_ in self._types]
        else:
            raise BuildError("With when=, the other threads would get no result; give out=, variables made with k.var.")
        names = _names(emitter, results)
        if self._further:
            operands[:0], names = names[-len(self._further) :], names[: -len(self._further)]
        if isinstance(self._result, Either):
            operands.insert(0, nodes.Pair((names[0], names[1])))
        else:
            operands.insert(0, nodes.Vector(names) if isinstance(self._result, Values) else names[0])
        return results[0] if self._is_single else Registers(results)

    def _variables(self, out: Any) -> list[Reg[Any]]:
        variables, types = list(out) if is_list(out) else [out], self._types
        if len(variables) != len(types):
            raise BuildError(
                f"{self._spelling} gives {len(types)} registers, so out takes {len(types)}, not {len(variables)}."
            )
        for variable, type_ in zip(variables, types, strict=True):
            if not isinstance(variable, Var):
                raise BuildError("out takes variables, made with k.var; other values are immutable.")
            if variable.type is not type_ and raw(variable.type) is not type_:
                raise BuildError(f"out must be {type_}, not {variable.type}. {how_to_get(variable.type, type_)}")
        return variables


def _names(emitter: Emitter, values: Sequence[Reg[Any]]) -> tuple[str, ...]:
    return tuple([x._name if x._region.open_in is emitter else use(emitter, x) for x in values])


def _lowering(fit: Fit, name: str, slot: Slot, given: dict[str, Any]) -> _Lower:
    value = given[name]
    if isinstance(slot, Memory):
        alignment = int(given[slot.alignment]) if isinstance(slot.alignment, str) else slot.alignment
        size = _bytes_touched(fit, slot, name, given, alignment)
        return lambda emitter, pointer: pointer._operand(emitter, alignment, size)
    if isinstance(slot, Tensor):
        coordinates = _vector(fit, name, slot.coordinates, value[1])
        return lambda emitter, pair: nodes.Address(_generic(emitter, pair[0]), 0, (coordinates(emitter, pair[1]),))
    if isinstance(slot, Values):
        return _vector(fit, name, slot, value)
    assert isinstance(slot, Value)
    if not is_list(value):
        return _scalar(fit, name, slot, value)
    only = _scalar(fit, name, slot, value[0])
    return lambda emitter, values: only(emitter, values[0])


def _bytes_touched(fit: Fit, slot: Memory, name: str, given: dict[str, Any], alignment: int) -> int:
    """Return how many bytes an access is known to touch while building, for the check of its bounds."""
    if fit.variant.name == "cp.async" and name == "src" and ("src_size" in given or "ignore_src" in given):
        return 0
    if name in ("dst", "src", "a") and isinstance(given.get("size"), int) and not slot.holds:
        return int(given["size"])
    return min(alignment, 16) if not slot.holds else alignment


def _generic(emitter: Emitter, pointer: Ptr[Any]) -> str:
    address = use(emitter, pointer.address)
    if pointer.space == "generic":
        return address
    if pointer.space not in ("global", "const"):
        raise BuildError(f"A tensor map must lie in global or constant memory, not in {pointer.space} memory.")
    return compute(emitter, u64, f"cvta.{pointer.space}.u64", address)._name


def _vector(fit: Fit, name: str, slot: Values, example: Any) -> _Lower:
    if not is_list(example):
        whole = _vector(fit, name, slot, [example])
        return lambda emitter, value: whole(emitter, [value])
    if all(isinstance(value, Reg) for value in example):
        return lambda emitter, values: nodes.Vector(_names(emitter, values))
    parts = [_scalar(fit, name, item, value) for item, value in zip(slot.items, example, strict=True)]
    return lambda emitter, values: nodes.Vector(
        tuple([lower(emitter, x) for lower, x in zip(parts, values, strict=True)])
    )


def _check_descriptor(variant: Variant, bits: int) -> None:
    """Check a constant instruction descriptor against the `tcgen05.mma` that it is given to."""
    try:
        MmaDescriptor.of(variant.name, variant.qualifiers, bits)
    except DescriptorError as error:
        raise BuildError(f"The instruction descriptor does not suit {variant.spelling}: {error}.") from None


def _scalar(fit: Fit, name: str, slot: Value, example: Any) -> _Lower:
    if isinstance(example, Reg):
        return use
    type_: Type = fit.type_of(slot)
    as_bits = slot.type.kind == "bits" and type_.kind != "bits"
    type_ = slot.type if as_bits and is_integer(type_) and fit.variant.name in ("and", "or", "xor") else type_

    def lower(emitter: Emitter, value: Any) -> nodes.Operand:
        if name == "descriptor" and fit.variant.name.startswith("tcgen05.mma"):
            _check_descriptor(fit.variant, int(value))
        if not slot.takes_constant:
            assign(emitter, register := fresh(emitter, type_), value)
            return register._name
        if refusal := slot.refusal(value):
            raise BuildError(f"Operand {name} of {fit.variant.spelling} {refusal}.")
        return bits_of(value, type_) if as_bits else constant(value, type_)

    return lower

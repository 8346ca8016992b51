"""Checking an instruction of a PTX text against the table, for `ptxgen check`, `lift` and the simulator."""

import re
from collections.abc import Callable, Iterator, Sequence

from ptxgen.errors import BuildError, UnsupportedError
from ptxgen.ir import nodes
from ptxgen.ir.printer import format_operand
from ptxgen.ir.scope import Symbol
from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import SELECTORS, Either, Memory, Name, Slot, Tensor, Value, Values
from ptxgen.isa.special import SPECIAL_REGISTERS
from ptxgen.isa.table import lookup
from ptxgen.isa.types import TYPES, fits, pred

SINK = "_"

Find = Callable[[str], Symbol | None]


class _Mismatch(Exception):
    """An operand does not fit its slot. The message completes the sentence "operand x ..."."""


def match(instruction: nodes.Instruction, find: Find) -> Variant:
    """Return the variant that an instruction is an instance of, or raise an error that says why there is none."""
    spelling, operands = instruction.spelling, plain_operands(instruction, find)
    variants = lookup(spelling)
    if instruction.guard and (problem := _problem(Value(pred), instruction.guard, False, find)):
        raise BuildError(f"The guard of {spelling} {problem}.")
    if variants[0].name == "call":
        _check_call(operands, find)
        return variants[0]
    candidates = [v for v in variants if len(v.results) + len(v.sources) == len(operands)]
    if not candidates:
        lists = " or ".join(dict.fromkeys(f"({', '.join(variant.slots)})" for variant in variants))
        raise BuildError(f"{spelling} takes the operands {lists}; it was given {len(operands)}.")
    problems = []
    for variant in candidates:
        slots = (*variant.results.items(), *variant.sources.items())
        for position, ((name, slot), operand) in enumerate(zip(slots, operands, strict=True)):
            if problem := _problem(slot, operand, position < len(variant.results), find):
                problems.append((position, f"Operand {name} of {spelling} {problem}."))
                break
        else:
            if variant.is_video:
                check_selectors(variant, operands)
            return variant
    raise BuildError(max(problems, key=lambda problem: problem[0])[1])


def check_selectors(variant: Variant, operands: Sequence[nodes.Operand]) -> None:
    """Raise `BuildError` unless a video instruction may have the selectors and minus signs that its operands carry."""
    parts = {name: x for name, x in zip(variant.slots, operands, strict=True) if isinstance(x, nodes.Part)}
    for name, part in parts.items():
        slot = variant.slots[name]
        assert isinstance(slot, Value)
        pattern, allowed = SELECTORS.get(slot.selector or "", ("", "no selector"))
        if part.selector and not re.fullmatch(pattern, part.selector):
            raise BuildError(f"Operand {name} of {variant.spelling} takes {allowed}, not {part.selector}.")
        if part.negated and not slot.negatable:
            raise BuildError(f"Operand {name} of {variant.spelling} cannot be negated.")
    if "d" in parts and "c" not in variant.sources:
        raise BuildError(f"With a selector on d, {variant.spelling} needs the operand c to merge its result into.")
    a, b, c = (name in parts and parts[name].negated for name in "abc")
    if (a != b) + c + ("po" in variant.qualifiers) > 1:
        raise BuildError(f"{variant.spelling} may negate the product, negate c or have .po, but only one of those.")


def components(name: str, find: Find) -> tuple[str, ...]:
    """Return `("v.x", "v.y")` for a vector register `v`, and any other name alone."""
    symbol = find(name)
    if symbol is None:
        length = 4 if f"{name}.x" in SPECIAL_REGISTERS else 1
    else:
        length = getattr(symbol.declaration, "vector", 1) if symbol.space == "reg" and "." not in name else 1
    return tuple(f"{name}.{axis}" for axis in "xyzw"[:length]) if length > 1 else (name,)


def plain_operands(instruction: nodes.Instruction, find: Find) -> tuple[nodes.Operand, ...]:
    """Return the operands with shorthand written out: a vector register as `{v.x, v.y}`, and `array[2]` in bytes."""

    def plain(operand: nodes.Operand) -> nodes.Operand:
        if isinstance(operand, str):
            return nodes.Vector(names) if len(names := components(operand, find)) > 1 else operand
        if isinstance(operand, nodes.Arguments):
            return nodes.Arguments(tuple(map(plain, operand.items)))
        if not isinstance(operand, nodes.Element):
            return operand
        array = getattr(find(operand.name), "declaration", None)
        if not isinstance(array, nodes.Variable) or not array.dims or array.type not in TYPES:
            raise BuildError(f"{operand.name} is indexed, but it is not declared as an array.")
        if operand.index:
            raise UnsupportedError(f"ptxgen does not cover {format_operand(operand)}, an array indexed by a register.")
        kind = nodes.Offset if instruction.spelling.startswith(("mov.", "cvta.")) else nodes.Address
        return kind(operand.name, operand.offset * TYPES[array.type].bits // 8)

    return tuple(map(plain, instruction.operands))


def unwrap(operand: nodes.Operand) -> nodes.Operand:
    """Return the register inside `{%r}` or `%r.b0`, and any other operand as it is."""
    if isinstance(operand, nodes.Part):
        return operand.name
    return operand.items[0] if isinstance(operand, nodes.Vector) and len(operand.items) == 1 else operand


def split_call(operands: tuple[nodes.Operand, ...]) -> tuple[tuple[nodes.Operand, ...], str, tuple[nodes.Operand, ...]]:
    """Return the results of a `call`, the name that it calls, and its arguments."""
    position = next((i for i, operand in enumerate(operands) if isinstance(operand, str)), 2)
    if position > 1:
        raise BuildError("call takes (results), a function and (arguments); the lists may be left out.")
    results, arguments = (
        part[0].items if part and isinstance(part[0], nodes.Arguments) else ()
        for part in (operands[:position], operands[position + 1 :])
    )
    return results, str(operands[position]), arguments


def _check_call(operands: tuple[nodes.Operand, ...], find: Find) -> None:
    results, name, arguments = split_call(operands)
    try:
        callee, *_ = (_symbol(item, find) for item in nodes.names_among((name, *results, *arguments)))
    except _Mismatch as mismatch:
        raise BuildError(f"An operand of call {mismatch}.") from None
    function, given = callee.declaration, (len(results), len(arguments))
    if isinstance(function, nodes.Function) and given != (len(function.results), len(function.params)):
        raise BuildError(
            f"{name} takes {len(function.params)} arguments and returns {len(function.results)} values; "
            f"this call has {len(arguments)} and {len(results)}."
        )


def _problem(slot: Slot, operand: nodes.Operand, is_result: bool, find: Find) -> str | None:
    try:
        match slot:
            case Value():
                _check_value(slot, unwrap(operand), is_result, find)
            case Values() | Either():
                for item, element in elements(slot, operand):
                    if element != SINK:
                        _check_value(item, element, is_result, find)
            case Memory(space):
                _check_address(space, operand, 0, find)
            case Tensor(coordinates):
                for item, element in elements(coordinates, _check_address("generic", operand, 1, find).extra[0]):
                    _check_value(item, element, False, find)
            case Name(kind):
                _check_name(kind, operand, find)
    except _Mismatch as mismatch:
        return str(mismatch)
    return None


def _symbol(operand: nodes.Operand, find: Find) -> Symbol:
    if not isinstance(operand, str):
        raise _Mismatch(f"cannot be {format_operand(operand)}")
    symbol = find(operand)
    if symbol is None:
        raise _Mismatch(f"is {operand}, which is not declared")
    if symbol.space == "reg" and "." not in operand and getattr(symbol.declaration, "vector", 1) > 1:
        raise _Mismatch(f"is the vector {operand}; name one of its components, such as {operand}.x")
    return symbol


def elements(slot: Values | Either, operand: nodes.Operand) -> Iterator[tuple[Value, nodes.Operand]]:
    """Return each part of a vector or a pair, together with what the table expects of it."""
    parts = operand.items if isinstance(operand, nodes.Vector | nodes.Pair) else (operand,)
    if len(parts) != len(slot.items) or isinstance(slot, Either) != isinstance(operand, nodes.Pair):
        raise _Mismatch(f"needs {len(slot.items)} registers, not {len(parts)}")
    return zip(slot.items, parts, strict=True)


def _check_name(kind: str, operand: nodes.Operand, find: Find) -> None:
    if kind == "sink":
        if operand != SINK:
            raise _Mismatch("must be the sink, _")
        return
    space = _symbol(operand.name if isinstance(operand, nodes.Offset) else operand, find).space
    if space != "label" if kind == "label" else space in ("reg", "special", "label"):
        raise _Mismatch(f"must name a {kind}")


def _check_value(slot: Value, operand: nodes.Operand, is_result: bool, find: Find) -> None:
    if isinstance(operand, int | nodes.Float):
        if is_result or not slot.takes_constant:
            raise _Mismatch("must be a register")
        _check_constant(slot, operand)
    elif slot.constant_only:
        if operand != "WARP_SZ":
            raise _Mismatch("must be a constant")
    elif not (is_result and operand == SINK):
        negated = isinstance(operand, nodes.Not) and slot.type is pred and not is_result
        name = operand.name if isinstance(operand, nodes.Not) and negated else operand
        symbol = _symbol(name.name if isinstance(name, nodes.Offset) and not is_result else name, find)
        if symbol.space != "reg" and (symbol.space != "special" or is_result):
            raise _Mismatch(f"must be a register, which {symbol.name} is not")
        or_wider = slot.or_wider or symbol.space == "special"  # Old code reads %tid.x in 16 bits.
        if symbol.type is None or not fits(symbol.type, slot.type, or_wider=or_wider):
            raise _Mismatch(f"must be {slot.type}, not {symbol.type}")


def _check_constant(slot: Value, constant: int | nodes.Float) -> None:
    if slot.type.kind != "bits" and isinstance(constant, nodes.Float) != (slot.type.kind == "float"):
        raise _Mismatch(f"must be {slot.type}, which the constant {format_operand(constant)} is not")
    if refusal := slot.refusal(constant if isinstance(constant, int) else format_operand(constant)):
        raise _Mismatch(refusal)


def _check_address(space: str, operand: nodes.Operand, extras: int, find: Find) -> nodes.Address:
    if not isinstance(operand, nodes.Address) or len(operand.extra) != extras:
        raise _Mismatch(f"must be an address, such as {'[%rd1, {%r1, %r2}]' if extras else '[%rd1+16]'}")
    if operand.base is not None:
        symbol = _symbol(operand.base, find)
        if symbol.space == "reg":
            if symbol.type is None or symbol.type.kind in ("float", "pred"):
                raise _Mismatch(f"needs an integer register for its address, not {symbol.type}")
        elif space == "generic":
            if symbol.space not in ("global", "shared", "local"):
                raise _Mismatch(f"cannot name {symbol.space} memory without a state space; add that, or use cvta")
        elif symbol.space != space.partition("::")[0]:
            raise _Mismatch(f"must point to {space} memory, not {symbol.space} memory")
    return operand

"""Holding one instruction against the table. The builder, `ptxgen check` and the simulator all come through here."""

from collections.abc import Callable, Iterator

from ptxgen.errors import BuildError, UnsupportedError
from ptxgen.ir import nodes
from ptxgen.ir.printer import format_operand
from ptxgen.ir.scope import Symbol
from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Either, LabelName, Memory, Slot, Value, Values, VariableName
from ptxgen.isa.table import lookup
from ptxgen.isa.targets import Target
from ptxgen.isa.types import fits, pred

SINK = "_"

Find = Callable[[str], Symbol | None]


class _Mismatch(Exception):
    """Completes the sentence "operand x ..."."""


def match(instruction: nodes.Instruction, target: Target, find: Find) -> Variant:
    """The row that the instruction is an instance of, or an error that says why there is none."""
    spelling, operands = instruction.spelling, instruction.operands
    variants = lookup(spelling)
    candidates = [v for v in variants if len(v.results) + len(v.sources) == len(operands)]
    if not candidates:
        lists = " or ".join(dict.fromkeys(f"({', '.join(variant.slots)})" for variant in variants))
        raise BuildError(f"{spelling} takes the operands {lists}; it was given {len(operands)}.")
    if instruction.guard and (problem := _problem(Value(pred), instruction.guard, False, find)):
        raise BuildError(f"The guard of {spelling} {problem}.")
    problems = []
    for variant in candidates:
        for position, ((name, slot), operand) in enumerate(zip(variant.slots.items(), operands, strict=True)):
            if problem := _problem(slot, operand, name in variant.results, find):
                problems.append((position, f"Operand {name} of {spelling} {problem}."))
                break
        else:
            variant.require(target)
            return variant
    raise BuildError(max(problems, key=lambda problem: problem[0])[1])


def unwrap(operand: nodes.Operand) -> nodes.Operand:
    """`{%r}` and `%r` are the same operand."""
    return operand.items[0] if isinstance(operand, nodes.Vector) and len(operand.items) == 1 else operand


def _problem(slot: Slot, operand: nodes.Operand, is_result: bool, find: Find) -> str | None:
    try:
        match slot:
            case Value():
                _check_value(slot, unwrap(operand), is_result, find)
            case Values() | Either():
                for item, element in elements(slot, operand):
                    _check_value(item, element, is_result, find)
            case Memory(space):
                _check_address(space, operand, find)
            case LabelName():
                if _symbol(operand, find).space != "label":
                    raise _Mismatch("must be a label")
            case VariableName():
                name = operand.name if isinstance(operand, nodes.Offset) else operand
                if _symbol(name, find).space in ("reg", "special", "label"):
                    raise _Mismatch("must name a variable")
    except _Mismatch as mismatch:
        return str(mismatch)
    return None


def _symbol(operand: nodes.Operand, find: Find) -> Symbol:
    if not isinstance(operand, str):
        raise _Mismatch(f"cannot be {format_operand(operand)}")
    symbol = find(operand)
    if symbol is None:
        raise _Mismatch(f"is {operand}, which is not declared")
    if isinstance(symbol.declaration, nodes.Variable) and symbol.space == "reg" and symbol.declaration.vector > 1:
        raise UnsupportedError(f"{operand} is a vector register, which ptxgen does not cover; use {{a, b}} instead.")
    return symbol


def elements(slot: Values | Either, operand: nodes.Operand) -> Iterator[tuple[Value, nodes.Operand]]:
    """Each part of a vector or a pair, with what the table expects of it."""
    parts = operand.items if isinstance(operand, nodes.Vector | nodes.Pair) else (operand,)
    if len(parts) != len(slot.items) or isinstance(slot, Either) != isinstance(operand, nodes.Pair):
        raise _Mismatch(f"needs {len(slot.items)} registers, not {len(parts)}")
    return zip(slot.items, parts, strict=True)


def _check_value(slot: Value, operand: nodes.Operand, is_result: bool, find: Find) -> None:
    if isinstance(operand, int | nodes.Float):
        if is_result:
            raise _Mismatch("is a result, so it must be a register")
        _check_constant(slot, operand)
    elif slot.constant_only:
        raise _Mismatch("must be a constant")
    elif not (is_result and operand == SINK):
        negated = isinstance(operand, nodes.Not) and slot.type is pred and not is_result
        symbol = _symbol(operand.name if isinstance(operand, nodes.Not) and negated else operand, find)
        if symbol.space != "reg" and (symbol.space != "special" or is_result):
            raise _Mismatch(f"must be a register, which {symbol.name} is not")
        if symbol.type is None or not fits(symbol.type, slot.type, or_wider=slot.or_wider):
            raise _Mismatch(f"must be {slot.type}, not {symbol.type}")


def _check_constant(slot: Value, constant: int | nodes.Float) -> None:
    if slot.type.kind != "bits" and isinstance(constant, nodes.Float) != (slot.type.kind == "float"):
        raise _Mismatch(f"must be {slot.type}, which the constant {format_operand(constant)} is not")
    allowed = slot.allowed
    if allowed is not None and constant not in allowed:
        choices = f"{allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else " or ".join(map(str, allowed))
        raise _Mismatch(f"must be {choices}, not {format_operand(constant)}")


def _check_address(space: str, operand: nodes.Operand, find: Find) -> None:
    if not isinstance(operand, nodes.Address) or operand.extra:
        raise _Mismatch("must be an address, such as [%rd1+16]")
    if operand.base is None:
        return
    symbol = _symbol(operand.base, find)
    if symbol.space == "reg":
        if symbol.type is None or symbol.type.kind in ("float", "pred"):
            raise _Mismatch(f"needs an integer register for its address, not {symbol.type}")
    elif symbol.space != space:
        raise _Mismatch(f"must point to {space} memory, not {symbol.space} memory")

"""One operation as an operator or a builder call."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from attrs import evolve

from ptxgen.builder.builder import Builder
from ptxgen.builder.calls import vocabulary
from ptxgen.builder.calls.parameters import PAIR, inputs, places, positional_inputs
from ptxgen.builder.pointers import Ptr
from ptxgen.errors import BuildError
from ptxgen.ir import nodes
from ptxgen.ir.match import SINK, unwrap
from ptxgen.ir.printer import format_instruction
from ptxgen.isa.forms import Form, Variant, role
from ptxgen.isa.operands import Memory, Name, Slot, Tensor, Value, Values, space_of
from ptxgen.isa.table import find
from ptxgen.isa.types import TYPES, Type, f32, f64, is_integer, pred, raw, u32, u64
from ptxgen.lift.expressions import (
    COMPARISONS,
    Bits,
    Expression,
    Operand,
    Writer,
    binary,
    bits_of,
    constant,
    inverse,
    listed,
    minus,
    unsigned,
)
from ptxgen.lift.operations import Operation, renamed
from ptxgen.lift.values import Web

_METHODS = {name: method for method, name in vocabulary.method_names().items()}
_SIGNLESS = {"add": "+", "sub": "-", "mul.lo": "*", "and": "&", "or": "|", "xor": "^", "setp.eq": "==", "setp.ne": "!="}
_ORDERS = {f"setp.{test}": symbol for test, symbol in COMPARISONS.items() if test != "ne"}
_BY_KIND = {
    "signed": _ORDERS,
    "unsigned": _ORDERS | {"div": "//", "rem": "%"},
    "float": _ORDERS | {"add.rn": "+", "sub.rn": "-", "mul.rn": "*", "div.rn": "/", "setp.neu": "!="},
}
_CONVERTED_ALREADY = (("cvta.to", "global", "global"), ("cvta", "generic", "param"))
"""The builder converts a `Ptr` argument and a `TensorMap` itself: the instruction, the pointer's space and its own."""
_MOVING = ("ld", "st", "ldu")


@cache
def _options(name: str, form: Form, qualifiers: tuple[str, ...]) -> tuple[dict[str, Any], frozenset[str]]:
    """Return the keywords that ask for a spelling's qualifiers, and those of them that the operands may imply."""
    found: dict[str, list[Any]] = {}
    needed, left = set(), list(qualifiers)
    for place in places(name, form):
        word = left.pop(0) if left and left[0] in place.group.words else ""
        if word in place.options:
            keyword, value = place.options[word]
            found.setdefault(keyword, []).append(value)
            if keyword == "types" or (not place.by and word != place.default):
                needed.add(keyword)
    options = {key: values[0] if len(values) == 1 else tuple(values) for key, values in found.items()}
    return options, frozenset(found.keys() - needed)


def _meaning(variant: Variant) -> tuple[object, ...]:
    """Return what two variants share exactly if they do the same."""
    words: list[object] = [
        space_of(word) or word for word in variant.qualifiers if word != "aligned" or "bar" in variant.name
    ]
    if variant.name in _MOVING:
        words = [TYPES[word].bits if word in TYPES else word for word in words if isinstance(word, str)]
    ordered = [word for word in words if role(str(word))]
    return variant.name, ordered, set(words), list(variant.slots)


class Calls(Writer):
    """`look_up` gives what a name stands for at the operation that is being written."""

    def __init__(self, builder: Builder, webs: Mapping[str, Web], look_up: Callable[[str], Operand]) -> None:
        super().__init__(builder)
        self._webs, self._look_up = webs, look_up

    def operand(self, operand: nodes.Operand, type_: Type) -> Operand:
        match unwrap(operand):
            case int() | nodes.Float() as number:
                return bits_of(number, type_)
            case nodes.Not(name):
                return inverse(self.register(self._look_up(name), pred))
            case nodes.Offset(name, offset):
                return self._sum(self._look_up(name), Bits(offset), type_)
            case "WARP_SZ":
                return Bits(32)
            case str(name):
                return self.special(name) if name.startswith("%") else self._look_up(name)
        raise BuildError(f"{operand} cannot stand here.")

    def condition(self, guard: str | nodes.Not, *, negated: bool = False) -> Expression:
        holds = self.register(self.operand(guard, pred), pred)
        return inverse(holds) if negated else holds

    def _result_type(self, op: Operation, type_: Type) -> Type:
        """Return the type that the first result's readers want, if it is as wide as `type_`."""
        wanted = self._webs[op.written[0]].type
        return wanted if wanted.bits == type_.bits else unsigned(type_.bits) if type_.kind == "bits" else type_

    def value(self, op: Operation) -> Operand | None:
        """Return the result of an operation that has a way of its own to be written, and else None."""
        if op.name == "mov":
            return self._move(op)
        if op.name == "pack":
            vector = op.sources[0]
            assert isinstance(vector, nodes.Vector)
            part = unsigned(op.type.bits // len(vector.items))
            first, *others = (self.operand(x, part) for x in vector.items)
            lowest = self.any_register(first, part)
            return self.call("pack", listed([lowest, *(self.number(x, lowest.value.type) for x in others)]))
        if op.name == "unpack":
            whole = self.any_register(self.operand(op.sources[0], op.type), op.type)
            return self.call("unpack", whole, constant(self._webs[op.written[0]].type))
        if not op.variant or not op.variant.qualifiers or op.variant.qualifiers[-1] not in TYPES:
            return self._of_address(op) if op.name == "isspacep" else None
        if op.name in ("cvta", "cvta.to", "mapa", "getctarank"):
            return self._of_address(op)
        head, _, last = op.variant.spelling.rpartition(".")
        return self._operator(op, head, TYPES[last]) if len(op.written) == 1 else None

    def _move(self, op: Operation) -> Operand:
        source, wanted = self.operand(op.sources[0], op.type), self._webs[op.written[0]].type
        if isinstance(source, Bits):
            bits = source.bits % (1 << op.type.bits)
            return Bits(bits - (1 << op.type.bits) * (op.type.kind == "signed" and bits >> (op.type.bits - 1)))
        if isinstance(source.value, Ptr) and wanted.bits == op.type.bits >= _address_bits(source):
            return source
        return self.widened(self.any_register(source, op.type), op.type, wanted)

    def _integer_type(self, op: Operation, type_: Type, operands: Sequence[Operand]) -> Type:
        """Return the type in which to do arithmetic whose bits do not depend on the sign."""
        held = [x.value.type for x in operands if isinstance(x, Expression) and x.is_register]
        choices = [*held, self._result_type(op, type_)]
        return next((t for t in choices if is_integer(t) and t.bits == type_.bits), unsigned(type_.bits))

    def _sum(self, a: Operand, b: Operand, type_: Type) -> Expression:
        for pointer, offset in ((a, b), (b, a)):
            if _address_bits(pointer) == type_.bits and not _address_bits(offset):
                assert isinstance(pointer, Expression)
                return self.indexed(pointer, offset)
        return self._binary(a, "+", b, type_)

    def _binary(self, a: Operand, symbol: str, b: Operand, type_: Type) -> Expression:
        if isinstance(a, Bits) and symbol in "+*&|^":
            a, b = b, a
        right = self.number(b, type_)
        if symbol in "+&" and type_.kind == "unsigned" and isinstance(b, Bits):
            negative = right.value - (1 << type_.bits)
            right = constant(negative) if negative >= -min(1 << 14, 1 << (type_.bits - 4)) else right
        if symbol in "&|^" and type(right.value) is int and right.value > 0xFF:
            right = Expression(f"0x{right.value:X}", right.value)
        elif symbol in ("//", "%") and isinstance(b, Bits) and not right.value:
            right = self.register(b, type_)
        return binary(self.register(a, type_), symbol, right)

    def _operator(self, op: Operation, head: str, type_: Type) -> Expression | None:
        """Return an instruction as Python operators, if they give its bits. `head` is its spelling less the type."""
        assert op.variant
        slots = list(op.variant.sources.values())
        if not all(isinstance(slot, Value) for slot in slots) or type_.lanes > 1 or type_.bits in (8, 128):
            return None
        if type_.kind == "float" and type_ not in (f32, f64):
            return None
        types = [slot.type for slot in slots if isinstance(slot, Value)]
        operands = [self.operand(x, each) for x, each in zip(op.sources, types, strict=True)]
        if head in ("cvt.u32", "cvt.u64") and type_ in (u32, u64) and _address_bits(operands[0]) == 32:
            assert isinstance(operands[0], Expression)
            return operands[0]  # A shared address is widened where it is read.
        if symbol := _BY_KIND.get(type_.kind, {}).get(head if head != "setp.eq" or type_.kind == "float" else ""):
            return self._binary(operands[0], symbol, operands[1], type_)
        if head == "selp":
            type_ = self._result_type(op, type_)
            a, b, condition = operands
            first = self.register(a, type_) if isinstance(b, Bits) else self.number(a, type_)
            return self.call("selp", first, self.number(b, type_), self.register(condition, pred))
        if head == "neg":
            return minus(self.register(operands[0], type_))
        if type_.kind == "float":
            return None
        if head in ("mul.wide", "mad.wide", "mad.lo"):
            return self._product(op, head, type_, operands)
        signless = self._integer_type(op, type_, operands[: 1 if head.startswith("sh") else 2])
        if head == "add":
            return self._sum(operands[0], operands[1], signless)
        if head in _SIGNLESS:
            return self._binary(operands[0], _SIGNLESS[head], operands[1], signless)
        if head == "not":
            return inverse(self.register(operands[0], signless))
        if head == "shr":
            shifted = self.register(operands[0], type_ if is_integer(type_) else unsigned(type_.bits))
            return binary(shifted, ">>", self.number(operands[1], u32))
        if head == "shl":
            shifted, amount = self.register(operands[0], signless), operands[1]
            scaled = (shifted, 1 << amount.bits) if isinstance(amount, Bits) and 0 <= amount.bits < 8 else None
            return evolve(binary(shifted, "<<", self.number(amount, u32)), scaled=scaled)
        return None

    def _product(self, op: Operation, head: str, type_: Type, operands: Sequence[Operand]) -> Expression | None:
        a, b, *addend = operands
        type_ = self._integer_type(op, type_, operands) if head == "mad.lo" else type_
        is_offset = isinstance(b, Bits) and (head == "mad.lo" or type_.bits == 32)
        if head == "mad.lo":
            product = self._binary(a, "*", b, type_)
        elif not addend or (is_offset and _address_bits(addend[0]) == 64):
            product = self.call("mul_wide", self.register(a, type_), self.number(b, type_))
        else:
            return None
        if is_offset and isinstance(b, Bits):
            product = evolve(product, scaled=(self.register(a, type_), b.bits))
        return self._sum(product, addend[0], product.value.type) if addend else product

    def _of_address(self, op: Operation) -> Expression:
        assert op.variant
        space = next(filter(None, map(space_of, op.variant.qualifiers)), "generic")
        source = self.operand(op.sources[0], u64)
        own = source.value.space if isinstance(source, Expression) and isinstance(source.value, Ptr) else None
        if isinstance(source, Expression) and (op.name, own, space) in _CONVERTED_ALREADY:
            return source
        given = "generic" if op.name in ("cvta.to", "isspacep") else space
        if op.name in ("mapa", "getctarank") and (own, space) == ("shared", "shared::cluster"):
            given = "shared"
        pointer = self.pointer(source, given, None, 0, afresh=False)
        if op.name == "cvta":
            return self.call("cvta", pointer)
        if op.name in ("cvta.to", "isspacep"):
            return self.call(op.name.replace(".", "_"), constant(space), pointer)
        if space == "generic":
            pointer = self.call("cvta_to", constant("shared::cluster"), pointer)
        if op.name == "getctarank":
            return self.call("getctarank", pointer)
        mapped = self.call("mapa", pointer, self.number(self.operand(op.sources[1], u32), u32))
        return self.call("cvta", mapped) if space == "generic" else mapped

    def instruction(self, op: Operation, **more: Expression) -> Expression | None:
        """Return the call of the table's method that emits this very instruction, or None if no call does.

        The shortest call is tried first: with the qualifiers that the operands imply left out, numbers for constants,
        and pointers that remember their arrays. An explicit call names every qualifier, and a blunt one passes
        registers of the exact types and fresh pointers.
        """
        variant = op.variant
        if not variant or variant.name not in _METHODS:
            return None
        statements = self.k.value._emitter.statements
        for is_blunt, is_explicit in itertools.product((False, True), repeat=2):
            try:
                call = self._attempt(op, variant, more, is_blunt=is_blunt, is_explicit=is_explicit)
            except BuildError:
                continue
            emitted = [v for v in find(statements[-1].spelling) if len(v.slots) == len(statements[-1].operands)]
            if _meaning(variant) in map(_meaning, emitted):
                return call
        return None

    def _attempt(
        self, op: Operation, variant: Variant, more: dict[str, Expression], *, is_blunt: bool, is_explicit: bool
    ) -> Expression:
        name, (options, implied) = variant.name, _options(variant.name, variant.form, variant.qualifiers)
        leading = vocabulary.positional(name)
        options = {key: x for key, x in options.items() if is_explicit or key not in implied or key in leading.values()}
        options |= {PAIR: True} if "|" in variant.extras else {}
        operands = dict(zip(variant.slots, (*op.results, *op.sources), strict=True))
        if parts := {key: x for key, x in operands.items() if isinstance(x, nodes.Part)}:
            options |= {vocabulary.SELECTOR_KEYWORDS[key]: x.selector for key, x in parts.items() if x.selector}
            options |= {"negate": negated} if (negated := "".join(key for key, x in parts.items() if x.negated)) else {}
        bound: dict[str, Type] = {}
        if name in _MOVING:
            bound["T"] = self._moved_type(op, TYPES[variant.qualifiers[-1]], operands)
        given = {key: self._argument(op, slot, operands[key], bound, is_blunt) for key, slot in inputs(variant).items()}
        order = positional_inputs(variant)
        for key, default in reversed(vocabulary.defaults(name).items()):
            usual = default(variant.qualifiers) if callable(default) else default
            if key in given and given[key].text == constant(usual).text and key not in order[:-1]:
                del given[key]
                order = [other for other in order if other != key]
        settings = {key: _setting(key, value) for key, value in options.items()}
        by_name = [key for key in order[3:] if key in vocabulary.defaults(name)]
        arguments = [given.pop(key) for key in order[: order.index(by_name[0]) if by_name else None]]
        for position, key in sorted(leading.items()):
            arguments.insert(position, settings.pop(key))
        return self.call(_METHODS[name], *arguments, **given, **settings, **more)

    def _moved_type(self, op: Operation, type_: Type, operands: Mapping[str, nodes.Operand]) -> Type:
        """Return the element type for a load or a store, which may be any that is as wide as the spelling's."""
        if op.written:
            return self._result_type(op, type_)
        value = list(operands.values())[1]
        stored = self.operand(value.items[0] if isinstance(value, nodes.Vector) else value, type_)
        held: Type = self.any_register(stored, unsigned(type_.bits) if type_.kind == "bits" else type_).value.type
        return held

    def _argument(
        self, op: Operation, slot: Slot, operand: nodes.Operand, bound: dict[str, Type], is_blunt: bool
    ) -> Expression:
        if isinstance(slot, Memory | Tensor):
            assert isinstance(operand, nodes.Address)
            base = self._look_up(operand.base) if operand.base else Bits(0)
            is_generic = isinstance(slot, Tensor) or slot.space == "generic"
            if is_generic and isinstance(base, Expression) and operand.base not in self._webs:
                base = self.call("cvta", base) if base.value.space != "generic" else base  # A variable, by its name.
            if isinstance(slot, Tensor):
                pointer = self.pointer(base, "generic", None, operand.offset, afresh=False)
                return listed([pointer, self._argument(op, slot.coordinates, operand.extra[0], bound, is_blunt)])
            element = bound.setdefault("T", slot.holds.type) if slot.holds else None
            return self.pointer(base, slot.space, element, operand.offset, afresh=is_blunt)
        if isinstance(slot, Values):
            items = operand.items if isinstance(operand, nodes.Vector) else (operand,)
            return listed(
                self._argument(op, part, x, bound, is_blunt) for part, x in zip(slot.items, items, strict=True)
            )
        if isinstance(slot, Name):
            raise BuildError("No method takes a name.")
        assert isinstance(slot, Value)
        type_ = slot.type
        x = Bits(0) if operand == SINK else self.operand(operand, type_)
        plain = unsigned(type_.bits) if type_.kind == "bits" else type_
        if slot.variable and slot.variable not in bound and not slot.constant_only:
            first = self.any_register(x, plain) if type_.kind == "bits" and not is_blunt else self.register(x, type_)
            bound[slot.variable] = first.value.type
            return first
        if isinstance(x, Bits):
            wanted = bound.get(slot.variable or "", plain)
            if slot.allowed and (signed := x.bits - (1 << type_.bits)) in slot.allowed:
                return constant(signed)
            is_register = not slot.constant_only and (not slot.takes_constant or (is_blunt and slot.refusal(x.bits)))
            return self.register(x, wanted) if is_register else self.number(x, wanted)
        if slot.variable:
            return self.register(x, bound[slot.variable])
        is_bits = x.is_register and x.value.type is raw(type_)
        return self.any_register(x, plain) if type_.kind == "bits" or is_bits else self.register(x, type_)

    def raw(self, op: Operation) -> Expression:
        """Return `k.raw` of an instruction that has no method."""
        numbers, sources = itertools.count(), list[Expression]()

        def source(name: str) -> str:
            x = self.operand(name, u32)
            is_pointer = name not in self._webs and isinstance(x, Expression) and isinstance(x.value, Ptr)
            sources.append(
                x
                if is_pointer and isinstance(x, Expression)
                else self.any_register(x, self._webs[name].type if name in self._webs else u32)
            )
            return f"%{next(numbers)}"

        results = [renamed(x, lambda name: name if name == SINK else f"%{next(numbers)}") for x in op.results]
        if op.variant and "|" in op.variant.extras:
            results = [nodes.Pair(("%0", "%1"))]
        operands = (*results, *(renamed(x, source) for x in op.sources))
        text = format_instruction(nodes.Instruction(op.variant.spelling if op.variant else op.target, operands))
        types = tuple(self._webs[name].type for name in op.written)
        returns = {"returns": constant(types if len(types) > 1 else types[0])} if types else {}
        return self.call("raw", constant(text), *sources, **returns)


def _setting(keyword: str, value: Any) -> Expression:
    return constant(TYPES[value] if keyword in ("to", "source") and value in TYPES else value)


def _address_bits(x: Operand) -> int:
    """Return the width of a pointer's address, or 0 for any other operand."""
    return x.value._base.type.bits if isinstance(x, Expression) and isinstance(x.value, Ptr) else 0

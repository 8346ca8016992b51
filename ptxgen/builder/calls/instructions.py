"""The builder's method for each instruction. Type checkers read `instructions.pyi`, generated from the same rows."""

from collections.abc import Callable
from typing import Any

from attrs import evolve

from ptxgen.builder.base import Base
from ptxgen.builder.calls import vocabulary
from ptxgen.builder.calls.binding import Call, forms, qualifier_keywords
from ptxgen.builder.calls.plan import Plan
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError, TargetError
from ptxgen.ir.match import check_selectors
from ptxgen.ir.nodes import Part
from ptxgen.isa.table import instructions, lookup

_KEPT_PLANS = 4096
_LISTS = (list, tuple)
_NUMBERS = (int, float)


def _kind(value: Any) -> Any:
    """Return the part of an argument that decides the variant: a register's type, but not a constant's value."""
    if isinstance(value, Ptr):
        return value.space, value.element
    if isinstance(value, _LISTS):
        return tuple([x.type if isinstance(x, Reg) else _kind(x) for x in value])
    if isinstance(value, Reg):
        return value.type
    return type(value) if isinstance(value, _NUMBERS) or hasattr(value, "dtype") else (None, value)


def _exact_kind(value: Any) -> Any:
    if type(value) is str:
        return value
    if isinstance(value, Reg):
        return type(value), value.type
    if isinstance(value, _LISTS):
        return tuple([x.type if type(x) is Reg else _exact_kind(x) for x in value])
    return (value.space, value.element) if isinstance(value, Ptr) else (type(value), value)


def _method(method: str, name: str) -> Callable[..., Any]:
    plans: dict[Any, Plan] = {}
    exact = name == "ldmatrix" or any("#" in form.operands or "size:" in form.operands for form in forms(name))
    kind = _exact_kind if exact else _kind

    def call(self: Base, /, *args: Any, when: Any = None, out: Any = None, **kwargs: Any) -> Any:
        kinds = []
        for x in args:
            kinds.append(x.type if type(x) is Reg else kind(x))
        if kwargs:
            qualifiers = qualifier_keywords(name)
            for word, x in kwargs.items():
                kinds.append((word, _exact_kind(x) if word in qualifiers else kind(x)))
        key = tuple(kinds)
        try:
            plan = plans[key]
        except (KeyError, TypeError):  # What cannot be hashed is no operand, as binding it will say.
            plan = Plan(Call(method, name, args, kwargs).bind(), args, kwargs)
            if len(plans) >= _KEPT_PLANS:
                plans.clear()
            plans[key] = plan
        try:
            return plan.emit(self._emitter, (*args, *kwargs.values()) if kwargs else args, when, out)
        except TargetError as error:
            if name == "cvt":
                error.message += "\nk.convert takes floats from one format to another on every target."
            raise

    whole = _with_selectors(call) if "@" in forms(name)[0].operands else call
    whole.__name__ = whole.__qualname__ = method
    whole.__doc__ = "\n".join(dict.fromkeys(f"{family.title}: {family.summary}" for family, _ in instructions()[name]))
    return whole


def _with_selectors(plain_call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the method of a video instruction, so that it also takes its operands' selectors and `negate=`."""

    def call(self: Base, /, *args: Any, negate: str | None = None, **kwargs: Any) -> Any:
        selectors = {name: kwargs.pop(keyword, None) for name, keyword in vocabulary.SELECTOR_KEYWORDS.items()}
        if not isinstance(negate := negate or "", str) or set(negate) - set("abc"):
            raise BuildError(f'negate names operands, such as "a" or "c", not {negate!r}.')
        emitter, written = self._emitter, list[Any]()
        append, emitter.append = emitter.append, written.append
        try:
            result = plain_call(self, *args, **kwargs)
        finally:
            emitter.append = append
        operands = list(written[-1].operands)
        variant = next(v for v in lookup(written[-1].spelling) if len(v.slots) == len(operands))
        for position, name in enumerate(variant.slots):
            if selectors.get(name) or name in negate:
                if not isinstance(operands[position], str):
                    raise BuildError(f"With a selector or a sign, operand {name} must be a register.")
                operands[position] = Part(operands[position], str(selectors.get(name) or ""), name in negate)
        check_selectors(variant, operands)
        for statement in (*written[:-1], evolve(written[-1], operands=tuple(operands))):
            append(statement)
        return result

    return call


class Instructions(Base):
    pass


for _name, _instruction in vocabulary.method_names().items():
    setattr(Instructions, _name, _method(_name, _instruction))

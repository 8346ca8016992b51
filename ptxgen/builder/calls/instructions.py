"""The methods themselves. Type checkers and editors read `instructions.pyi`, which is generated from the same rows."""

from collections.abc import Callable
from typing import Any

from ptxgen.builder.base import Base
from ptxgen.builder.calls import vocabulary
from ptxgen.builder.calls.binding import Call, forms, qualifier_keywords
from ptxgen.builder.calls.plan import Plan
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import TargetError
from ptxgen.isa.table import instructions

_KEPT_PLANS = 4096
_LISTS = (list, tuple)
_NUMBERS = (int, float)


def _kind(value: Any) -> Any:
    """All that a plan depends on, where a constant's value is not part of that."""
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

    call.__name__ = call.__qualname__ = method
    call.__doc__ = "\n".join(dict.fromkeys(f"{family.title}: {family.summary}" for family, _ in instructions()[name]))
    return call


class Instructions(Base):
    pass


for _name, _instruction in vocabulary.method_names().items():
    setattr(Instructions, _name, _method(_name, _instruction))

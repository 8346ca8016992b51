"""Finding the variant that a call means, or saying why there is none."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, NoReturn

from ptxgen.builder.calls import vocabulary
from ptxgen.builder.calls.operands import Fit, Mismatch, describe, is_list
from ptxgen.builder.calls.parameters import PAIR, Place, inputs, places, positional_inputs
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import BuildError, nearest
from ptxgen.isa.forms import Form, Variant
from ptxgen.isa.operands import space_of
from ptxgen.isa.table import instructions
from ptxgen.isa.types import raw

_SHOWN = 12


class Binding(NamedTuple):
    fit: Fit
    arguments: dict[str, int | str | None]
    """Where each operand stands in the call: its position, its keyword, or None for its default."""
    defaults: dict[str, Any]


def forms(name: str) -> list[Form]:
    return [form for _, form in instructions()[name]]


@cache
def qualifier_keywords(name: str) -> frozenset[str]:
    found = {keyword for form in forms(name) for place in places(name, form) for keyword, _ in place.options.values()}
    return frozenset(found | {PAIR for form in forms(name) if "|pred?" in form.operands})


@cache
def _operand_keywords(name: str) -> frozenset[str]:
    sides = (
        form.operands if vocabulary.accumulates(name) else form.operands.rpartition("=")[2] for form in forms(name)
    )
    return frozenset(operand for side in sides for operand in re.findall(r"(?:^|[ ,])(\w+):", side))


class Call:
    """The arguments of one call, sorted into qualifiers and operands."""

    def __init__(self, method: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._method, self._name, self._args = f"k.{method}", name, args
        leading = vocabulary.positional(name)
        given = {keyword: args[i] for i, keyword in leading.items() if i < len(args)}
        self._positions = [i for i in range(len(args)) if i not in leading]
        self._named: dict[str, Any] = {}
        for keyword, value in kwargs.items():
            if keyword in given:
                raise BuildError(f"{self._method} was given {keyword} twice.")
            if keyword in qualifier_keywords(name):
                given[keyword] = value
            elif keyword not in _operand_keywords(name):
                known = sorted(qualifier_keywords(name) | _operand_keywords(name) | {"when"})
                hint = f" Did you mean {guess}?" if (guess := nearest(keyword, known, 0.6)) else ""
                raise BuildError(f"{self._method} has no {keyword}.{hint} It takes {', '.join(known)}.")
            elif value is not None:
                self._named[keyword] = value
        self._options = {keyword: self._plain(keyword, value) for keyword, value in given.items() if value is not None}
        self._paired = bool(self._options.pop(PAIR, False))
        for keyword in leading.values():
            if keyword not in self._options:
                raise BuildError(f"{self._method} needs its {keyword}: {self._values_of(keyword, forms(name))}.")

    def _plain(self, keyword: str, value: Any) -> Any:
        if is_list(value):
            return tuple(self._plain(keyword, item) for item in value)
        if isinstance(value, Reg | Ptr):
            choices = self._values_of(keyword, forms(self._name))
            raise BuildError(f"The {keyword} of {self._method} is {choices}, not a {describe(value)} operand.")
        return str(value) if isinstance(value, type) else value

    def bind(self) -> Binding:
        found: list[tuple[Place | None, Binding]] = []
        for form in forms(self._name):
            if (choices := self._choices(form, self._options)) is None:
                continue
            unsettled = (p for p, chosen in zip(places(self._name, form), choices, strict=True) if not (chosen or p.by))
            missing = next((place for place in unsettled if place.default is None), None)
            for variant, arguments in self._variants(form, choices, narrow=True):
                with contextlib.suppress(Mismatch):
                    found.append((missing, binding := self._fit(variant, arguments)))
                    if not (missing or binding.fit.liberties):
                        return binding
        if not found:
            self._explain()
        missing, binding = min(found, key=lambda pair: (pair[0] is not None, pair[1].fit.liberties))
        if missing:
            keyword = next(iter(missing.options.values()))[0]
            values = _listed(repr(value) for _, value in missing.options.values())
            raise BuildError(f"{self._method}{self._with(self._options)} needs {keyword}={values}.")
        return binding

    def _choices(self, form: Form, options: Mapping[str, Any]) -> list[tuple[str, ...] | None] | None:
        """Return the qualifier that the options choose for each place, or None if the form cannot meet them."""
        unmet = {keyword for keyword, value in options.items() if value is not False}
        found: list[tuple[str, ...] | None] = []
        for place in places(self._name, form):
            asked = [word for word, operand in place.operands.items() if operand in self._named]
            for word, (keyword, value) in place.options.items():
                if keyword in options and self._wanted(place, options[keyword]) == value:
                    asked.append(word)
                    unmet.discard(keyword)
            if place.group.optional and "v2" in place.options and options.get("vec") == 1:
                asked.append("")
                unmet.discard("vec")
            if len(asked) > 1 or (not asked and self._contradicts(place, options)):
                return None
            found.append(tuple(asked) or None)
        return None if unmet else found

    @staticmethod
    def _wanted(place: Place, value: Any) -> Any:
        if isinstance(value, tuple):
            return value[place.turn] if len(value) == 2 and place.turn < 2 else None
        return None if place.turn and place.group.optional else value

    @staticmethod
    def _contradicts(place: Place, options: Mapping[str, Any]) -> bool:
        """Return whether an option applies to this place, but asks for none of its qualifiers."""
        spoken = [options[keyword] for keyword, _ in place.options.values() if keyword in options]
        if any(isinstance(value, tuple) for value in spoken):
            return True
        if place.group.optional or place.group.words == ("popc",):
            return False
        return bool(spoken or place.operands)

    def _variants(
        self, form: Form, choices: list[tuple[str, ...] | None], *, narrow: bool
    ) -> Iterator[tuple[Variant, dict[str, int | str | None]]]:
        """Yield the variants that take the call's operands, each with where those stand in the call.

        With `narrow`, only variants of the operands' own types and state spaces are tried.
        """
        leaves = list(_leaves([*(self._args[i] for i in self._positions), *self._named.values()]))
        types = [x.type if isinstance(x, Reg) else x.element for x in leaves]
        words = {str(type_) for type_ in (*types, *map(raw, types))}
        spaces = {x.space for x in leaves if isinstance(x, Ptr)}
        spaces |= {"shared::cluster"} if "shared" in spaces else set()

        def candidates(place: Place) -> Sequence[str]:
            everything = place.group.choices
            if not place.by:
                return [everything[0] if place.default is None else place.default]
            if len(everything) == 1 or not narrow or place.by == "length":
                return everything
            return [w for w in everything if (w in words if place.by == "type" else not w or space_of(w) in spaces)]

        axes = [chosen or candidates(place) for chosen, place in zip(choices, places(self._name, form), strict=True)]
        for picked in itertools.product(*axes):
            for variant in form.variants(self._name, tuple(filter(None, picked))):
                if (arguments := self._arguments(variant)) is not None:
                    yield variant, arguments

    def _arguments(self, variant: Variant) -> dict[str, int | str | None] | None:
        order, slots = positional_inputs(variant), inputs(variant)
        arguments: dict[str, int | str | None] = dict(zip(order, self._positions, strict=False))
        if len(self._positions) > len(order) or self._paired != ("|" in variant.extras):
            return None
        if any(name in arguments or name not in slots for name in self._named):
            return None
        arguments |= {name: name for name in self._named}
        arguments |= dict.fromkeys(name for name in vocabulary.defaults(self._name) if name in slots.keys() - arguments)
        return arguments if len(arguments) == len(slots) else None

    def _fit(self, variant: Variant, arguments: dict[str, int | str | None]) -> Binding:
        defaults = {name: vocabulary.defaults(self._name)[name] for name, at in arguments.items() if at is None}
        defaults = {name: value(variant.qualifiers) if callable(value) else value for name, value in defaults.items()}
        given = {
            name: self._args[at] if isinstance(at, int) else self._named[at]
            for name, at in arguments.items()
            if at is not None
        }
        return Binding(Fit(variant, given | defaults, "source" in self._options), arguments, defaults)

    def _values_of(self, keyword: str, candidates: Iterable[Form]) -> str:
        options = (
            option for form in candidates for place in places(self._name, form) for option in place.options.values()
        )
        return _listed(repr(value) for name, value in options if name == keyword)

    @staticmethod
    def _with(options: Mapping[str, Any]) -> str:
        return " with " + ", ".join(f"{keyword}={value!r}" for keyword, value in options.items()) if options else ""

    def _explain(self) -> NoReturn:
        """Raise an error that names the first option that no form combines with those before it, or else an operand."""
        left = forms(self._name)
        accepted: dict[str, Any] = {}
        for keyword, value in self._options.items():
            narrowed = [form for form in left if self._choices(form, {**accepted, keyword: value}) is not None]
            if not narrowed:
                if value is False:
                    raise BuildError(f"{self._method}{self._with(accepted)} requires {keyword}; leave that out.")
                values = self._values_of(keyword, left)
                way_out = f"it takes {values}" if values and value is not True else "leave that out"
                raise BuildError(f"{self._method}{self._with(accepted)} has no {keyword}={value!r}; {way_out}.")
            left, accepted = narrowed, {**accepted, keyword: value}
        mismatches = []
        for form in left:
            for variant, arguments in self._variants(form, self._choices(form, accepted) or [], narrow=False):
                try:
                    self._fit(variant, arguments)
                except Mismatch as mismatch:
                    mismatches.append(mismatch)
                else:
                    raise BuildError(f"{self._method} needs a register to take its type from; k.mov makes one.")
        if not mismatches:
            lists = " or ".join(dict.fromkeys(self._operand_list(form) for form in left))
            count = len(self._positions) + len(self._named)
            raise BuildError(f"{self._method}{self._with(accepted)} takes the operands {lists}; it was given {count}.")
        furthest = max(mismatch.progress for mismatch in mismatches)
        first, *_ = nearest_ = [mismatch for mismatch in mismatches if mismatch.progress == furthest]
        wanted = _listed(mismatch.wanted for mismatch in nearest_)
        advice = f" {first.advice}" if first.advice and wanted == first.wanted else ""
        call = f"{self._method}{self._with(accepted)}"
        raise BuildError(f"Operand {first.operand} of {call} must be {wanted}, not {first.given}.{advice}")

    def _operand_list(self, form: Form) -> str:
        *_, variant = form.variants(self._name, next(form.choices())[1])
        order, defaults = positional_inputs(variant), vocabulary.defaults(self._name)
        return f"({', '.join(name + '=' * (name not in order or name in defaults) for name in inputs(variant))})"


def _leaves(values: Iterable[Any]) -> Iterator[Reg[Any] | Ptr[Any]]:
    for value in values:
        if isinstance(value, Reg | Ptr):
            yield value
        elif is_list(value):
            yield from _leaves(value)


def _listed(items: Iterable[str]) -> str:
    *others, last = list(dict.fromkeys(items)) or [""]
    if len(others) >= _SHOWN:
        return f"{', '.join(others[:_SHOWN])}, ... or {last}"
    return f"{', '.join(others)} or {last}" if others else last

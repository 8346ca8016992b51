"""Checking the arguments of a public call against its annotations, so that a wrong one is named where it is given."""

import functools
import inspect
import numbers
import reprlib
import types
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from ptxgen.errors import PtxgenError

_Subject = TypeVar("_Subject", bound=Callable[..., Any])
_SHORT = reprlib.Repr()
_SHORT.maxother = 80


class Kind(NamedTuple):
    """A test for arguments that no class describes, and its name in errors. Use it as `Annotated[Any, Kind(...)]`."""

    accepts: Callable[[Any], bool]
    name: str


def _instance(of: Any, name: str) -> Kind:
    return Kind(lambda value: isinstance(value, of), name)


_PLAIN: dict[object, Kind] = {
    type(None): _instance(type(None), "None"),
    int: _instance(int | numbers.Integral, "a whole number"),
    float: _instance(numbers.Real, "a number"),
    str: _instance(str, "text"),
    Callable: Kind(callable, "a function"),
}
_ANYTHING = Kind(lambda _: True, "anything")


def _kind(hint: Any) -> Kind:
    """Return the test for an annotation. Lists and tuples pass for each other.

    A class may say in `_MADE_BY` how to get an instance, which the error then repeats.
    """
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        return parts[1]
    if origin in _PLAIN:
        return _PLAIN[origin]
    if origin is Literal:
        return Kind(lambda value: isinstance(value, str) and value in parts, f"one of {', '.join(map(repr, parts))}")
    if origin in (Union, types.UnionType):
        kinds = list(map(_kind, parts))
        return Kind(lambda value: any(k.accepts(value) for k in kinds), " or ".join(kind.name for kind in kinds))
    if origin in (tuple, Sequence):
        each, count = _kind(parts[0]), len(parts) if origin is tuple and parts[-1] is not ... else None
        if count and parts.count(parts[0]) < count:
            each = _ANYTHING

        def accepts(value: Any) -> bool:
            listed = isinstance(value, tuple | list | range)
            return listed and count in (None, len(value)) and all(map(each.accepts, value))

        return Kind(accepts, f"a tuple {f'of {count}' if count else 'or a list'}, each {each.name}")
    if origin in (Any, bool) or not isinstance(origin, type) or getattr(origin, "_is_protocol", False):
        return _ANYTHING
    made_by = f" ({origin._MADE_BY})" if hasattr(origin, "_MADE_BY") else ""
    return _instance(origin, f"a {origin.__name__}{made_by}")


def _function(function: Callable[..., Any], error: type[PtxgenError], title: str = "") -> Callable[..., Any]:
    title = title or function.__qualname__.removesuffix(".__init__")

    @functools.cache  # On the first call, when the classes that it names exist.
    def wanted() -> tuple[list[str], dict[str, Kind]]:
        hints, parameters = get_type_hints(function, include_extras=True), inspect.signature(function).parameters
        kinds = {name: _kind(hints[name]) for name in parameters if name in hints}
        return [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD], kinds

    @functools.wraps(function)
    def call(*given: Any, **named: Any) -> Any:
        names, kinds = wanted()
        for name, value in (*zip(names, given, strict=False), *named.items()):
            if name in kinds and not kinds[name].accepts(value):
                raise error(f"{title} takes as `{name}` {kinds[name].name}; not {_SHORT.repr(value)}.")
        return function(*given, **named)

    return call


def checked(error: type[PtxgenError], title: str = "") -> Callable[[_Subject], _Subject]:
    """Return a decorator that raises `error` for an argument that does not match its annotation.

    It takes a function, which errors call `title` if that is given, or a class, whose public methods it checks. The
    constructor of an attrs class is left to check its own fields.
    """

    def decorate(subject: Any) -> Any:
        if not isinstance(subject, type):
            return _function(subject, error, title)
        for name, member in list(vars(subject).items()):
            if not name.startswith("_") or (name == "__init__" and not hasattr(subject, "__attrs_attrs__")):
                if isinstance(member, classmethod):
                    setattr(subject, name, classmethod(_function(member.__func__, error)))
                elif inspect.isfunction(member):
                    setattr(subject, name, _function(member, error))
        return subject

    return decorate

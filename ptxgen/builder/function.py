"""`@func`: device functions."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, get_args, get_origin, get_type_hints

from ptxgen.builder.builder import Builder
from ptxgen.builder.emitter import Emitter, require_identifier
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.unit import Unit
from ptxgen.builder.values import Reg, Registers, compute, use
from ptxgen.errors import BuildError
from ptxgen.ir import nodes
from ptxgen.isa.types import TYPES, Type, raw, u32

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")


class _Kind(NamedTuple):
    """The type of a register or, with `space`, of a pointer to `element`."""

    type: Type
    space: str | None = None
    element: Type | None = None

    @classmethod
    def of(cls, value: Reg[Any] | Ptr[Any]) -> "_Kind":
        return cls(value.type) if isinstance(value, Reg) else cls(value._base.type, value.space, value.element)

    @property
    def carrier(self) -> Type:
        """The type that a call passes it as, which has at least 32 bits."""
        return raw(self.type if self.type.bits >= 32 else u32)


class _Callee(NamedTuple):
    name: str
    results: list[_Kind]
    returns_tuple: bool


def func(
    function: Callable[Concatenate[Builder, _Params], _Result],
) -> Callable[Concatenate[Builder, _Params], _Result]:
    """Turn a Python function into a device function (`.func`). It is called as before, with the builder first.

    Registers and pointers are passed on the device. One copy of the function is built for each combination of their
    types and of the other arguments' values. One that calls itself needs a return annotation.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(k: Builder, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(k, Builder):
            raise BuildError(f"A device function takes the builder first: {function.__name__}(k, ...).")
        emitter, unit = k._emitter, k._emitter.unit
        arguments = dict(list(signature.bind(k, *args, **kwargs).arguments.items())[1:])
        arguments = {name: _as_annotated(k, value, _hints(function).get(name)) for name, value in arguments.items()}
        passed: list[Reg[Any] | Ptr[Any]] = []
        key = (function, *((name, _shape(value, passed)) for name, value in arguments.items()))
        if key not in unit.callees:
            unit.callees[key] = name = unit.numbered(require_identifier(function.__name__, "a function") + "$")
            with emitter.paused():
                built = _build(unit, name, function, signature, arguments)
            if unit.callees[key] not in (name, built):
                raise BuildError(f"{function.__name__} is recursive, so it must return just what its annotation says.")
            unit.callees[key] = built
        elif isinstance(unit.callees[key], str):  # It is still being built.
            unit.callees[key] = _declared(unit, unit.callees[key], function, passed)
        callee = unit.callees[key]
        sources = nodes.Arguments(tuple(_send(emitter, value) for value in passed))
        names = [emitter.new_name(kind.carrier) for kind in callee.results]
        emitter.emit("call", *[nodes.Arguments(tuple(names))] * bool(names), callee.name, *[sources] * bool(passed))
        results = Registers(_receive(emitter, kind, name) for kind, name in zip(callee.results, names, strict=True))
        return results if callee.returns_tuple else results[0] if results else None

    return call


_hints = functools.lru_cache(maxsize=256)(get_type_hints)


def _as_annotated(k: Builder, value: Any, annotation: Any) -> Any:
    """Return an argument, checked against its `Reg[T]` or `Ptr[T]` annotation. A number becomes a register."""
    generic, (inner, *_) = get_origin(annotation), get_args(annotation) or (None,)
    if generic is Reg and inner in TYPES.values():
        return value if isinstance(value, Reg) and value.type is inner else k.mov(inner, value)
    if generic is Ptr and inner in TYPES.values() and getattr(value, "element", None) is not inner:
        raise BuildError(f"Expected a Ptr[{inner}], not {value!r}.")
    return value


def _shape(value: Any, passed: list[Reg[Any] | Ptr[Any]]) -> Any:
    """Return the part of an argument that selects a copy of the function, and add its registers to `passed`."""
    if isinstance(value, Reg | Ptr):
        passed.append(value)
        return _Kind.of(value)
    if isinstance(value, list | tuple):
        return tuple(_shape(item, passed) for item in value)
    try:
        return type(value), repr(value), hash(value), value
    except TypeError:
        raise BuildError(f"A device function cannot take a {type(value).__name__}; pass a tuple.") from None


def _registers(prefix: str, kinds: Iterable[_Kind]) -> tuple[nodes.Variable, ...]:
    return tuple(nodes.Variable("reg", str(kind.carrier), f"{prefix}{i}") for i, kind in enumerate(kinds))


def _declared(unit: Unit, name: str, function: Callable[..., Any], passed: list[Reg[Any] | Ptr[Any]]) -> _Callee:
    """Declare a function that is called before it is finished, with the results that its annotation gives."""
    hint = _hints(function).get("return")
    is_tuple = get_origin(hint) is tuple
    parts = get_args(hint) if is_tuple else () if hint is type(None) else (hint,)
    if not all(get_origin(part) is Reg and get_args(part)[0] in TYPES.values() for part in parts):
        raise BuildError(
            f"{function.__name__} calls itself, so its result must be known ahead: annotate it as None, as a register "
            "such as Reg[u32], or as a tuple of those."
        )
    kinds = [_Kind(get_args(part)[0]) for part in parts]
    params = _registers("%arg", map(_Kind.of, passed))
    unit.functions.append(nodes.Function("func", name, params, None, _registers("%result", kinds)))
    return _Callee(name, kinds, is_tuple)


def _build(
    unit: Unit, name: str, function: Callable[..., Any], signature: inspect.Signature, arguments: dict[str, Any]
) -> _Callee:
    emitter = Emitter(unit)
    params: list[nodes.Variable] = []

    def inside(value: Any) -> Any:
        if isinstance(value, list | tuple):
            items = [inside(item) for item in value]
            return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
        if not isinstance(value, Reg | Ptr):
            return value
        kind = _Kind.of(value)
        params.append(nodes.Variable("reg", str(kind.carrier), f"%arg{len(params)}"))
        return _receive(emitter, kind, params[-1].name)

    builder = Builder(emitter)
    bound = signature.bind_partial(builder)
    bound.arguments.update({name: inside(value) for name, value in arguments.items()})
    returned = function(*bound.args, **bound.kwargs)
    values = list(returned) if isinstance(returned, list | tuple) else [] if returned is None else [returned]
    if not all(isinstance(value, Reg | Ptr) for value in values):
        raise BuildError(f"{function.__name__} must return registers or pointers, not {returned!r}; see k.mov.")
    if values and builder._returns_early:
        raise BuildError(f"k.ret would leave {function.__name__} without its result; use k.var and `with k.block`.")
    kinds = [_Kind.of(value) for value in values]
    results = _registers("%result", kinds)
    for result, value in zip(results, values, strict=True):
        emitter.emit(f"mov.{result.type}", result.name, _send(emitter, value))
    builder.ret()
    unit.functions.append(nodes.Function("func", name, tuple(params), emitter.close(), results))
    return _Callee(name, kinds, isinstance(returned, list | tuple))


def _send(emitter: Emitter, value: Reg[Any] | Ptr[Any]) -> str:
    register = value.address if isinstance(value, Ptr) else value
    name, bits = use(emitter, register), register.type.bits
    if bits == 1:
        return compute(emitter, u32, "selp.u32", 1, 0, name)._name
    return name if bits >= 32 else compute(emitter, u32, f"cvt.u32.u{bits}", name)._name


def _receive(emitter: Emitter, kind: _Kind, name: str) -> Reg[Any] | Ptr[Any]:
    type_ = kind.type
    if type_.bits == 1:
        return compute(emitter, type_, "setp.ne.u32", name, 0)
    if type_.bits < 32:
        return compute(emitter, type_, f"cvt.u{type_.bits}.u32", name)
    register = Reg(type_, name, emitter.region)
    return Ptr(kind.element, kind.space, register) if kind.element and kind.space else register

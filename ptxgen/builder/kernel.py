"""`@kernel`: from a Python function to a program."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, Unpack, get_args, get_origin, get_type_hints, overload

from attrs import evolve

from ptxgen.builder.bounds import Bounds, declared_grid, directives
from ptxgen.builder.builder import Builder
from ptxgen.builder.emitter import Emitter, require_identifier
from ptxgen.builder.origin import authors_traceback
from ptxgen.builder.params import Param
from ptxgen.builder.pointers import ARGUMENT_ALIGNMENT, Demands, Ptr, Struct, TensorMap
from ptxgen.builder.rebinding import RebindingError
from ptxgen.builder.unit import Unit
from ptxgen.builder.values import Reg, compute
from ptxgen.errors import BuildError, InputError, Location, PtxgenError, TargetError, unknown
from ptxgen.ir import nodes
from ptxgen.ir.printer import print_module
from ptxgen.ir.program import STRUCT, TENSOR_MAP, Argument, Manifest, ParamValue, Program, struct_type
from ptxgen.isa.needs import HOPPER
from ptxgen.isa.table import require_on
from ptxgen.isa.targets import Target, get_target, parse_version
from ptxgen.isa.types import TYPES, b8, plain, pred, u64

KernelFunction = Callable[..., None]
_LARGEST_STRUCT, _USUAL_ARGUMENT_BYTES = 32764, 4352


class Variant(NamedTuple):
    """A kernel for one target and one choice of parameters. `body` takes the builder and the arguments."""

    params: dict[str, ParamValue]
    arguments: tuple[Argument, ...]
    bounds: Bounds
    body: Callable[..., object]


class Kernel:
    """A kernel function, as `@kernel` returns it. `build` makes its PTX.

    The function's first argument is the builder. Its other positional arguments are passed at launch, and its
    keyword-only parameters are fixed while building.
    """

    def __init__(self, function: KernelFunction, bounds: Bounds, ptx: str | None, requires: str | None = None) -> None:
        self.name = function.__name__
        self.summary = " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
        self._function = function
        self._bounds = bounds
        self._ptx = ptx
        self._requires = requires

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    def __call__(self, *arguments: object, **params: object) -> None:
        raise InputError(f"A kernel is not called. Use device.load({self.name}.build(device.target)).launch(...).")

    @cached_property
    def _signature(self) -> tuple[tuple[Argument, ...], dict[str, Param]]:
        try:
            hints, whole = get_type_hints(self._function), get_type_hints(self._function, include_extras=True)
        except NameError as error:
            raise BuildError(f"An annotation of {self.name} cannot be resolved: {error}; import it.") from None
        hints |= {name: whole[name] for name, hint in hints.items() if hint is Struct}
        parameters = list(inspect.signature(self._function).parameters.values())
        if not parameters or parameters[0].kind is parameters[0].KEYWORD_ONLY:
            raise BuildError(f"{self.name} must take the builder first: def {self.name}(k: Builder, ...).")
        arguments = tuple(_argument(p, hints.get(p.name)) for p in parameters[1:] if p.kind is not p.KEYWORD_ONLY)
        return arguments, {p.name: Param.of(p, hints.get(p.name)) for p in parameters if p.kind is p.KEYWORD_ONLY}

    @property
    def defaults(self) -> dict[str, ParamValue | None]:
        """The default of each keyword-only parameter, or None for one that must be given."""
        return {name: param.default for name, param in self._signature[1].items()}

    def _param(self, name: str) -> Param:
        params = self._signature[1]
        if name not in params:
            raise unknown("parameter", name, params)
        return params[name]

    def _build_from_text(self, target: Target, given: Mapping[str, Any]) -> Program:
        """Build as `build` does, but parse any parameter that is text, as a command line gives it."""
        parsed = {name: self._param(name).parse(text) for name, text in given.items() if isinstance(text, str)}
        return self.build(target, **{**given, **parsed})

    def _bind(self, given: Mapping[str, ParamValue]) -> dict[str, ParamValue]:
        values = self.defaults | {name: self._param(name).check(value) for name, value in given.items()}
        if missing := [name for name, value in values.items() if value is None]:
            raise InputError(f"{self.name} has no default for {', '.join(missing)}; give a value.")
        return {name: value for name, value in values.items() if value is not None}

    def build(self, target: Target | str, /, **params: ParamValue) -> Program:
        """Return the `Program` for one target and one choice of parameters: the PTX, with its manifest."""
        target = get_target(target)
        try:
            return self._build(target, self._variant(target, self._bind(params)))
        except PtxgenError as error:
            traceback, line = authors_traceback(error.__traceback__)
            line = error.line if isinstance(error, RebindingError) else line
            if line or isinstance(error, BuildError):
                code = inspect.unwrap(self._function).__code__
                error.where = (line or Location(code.co_filename, code.co_firstlineno)).quote(self.name)
            raise error.with_traceback(traceback) from None

    def _variant(self, target: Target, params: dict[str, ParamValue]) -> Variant:
        if self._requires:
            require_on(self._requires, target)
        return Variant(params, self._signature[0], self._bounds, partial(self._function, **params))

    def _exists_on(self, target: Target) -> bool:
        """Return whether the target has what the kernel declares that it requires, without building it."""
        try:
            self._variant(target, self._bind({}))
        except TargetError:
            return False
        return True

    def _build(self, target: Target, variant: Variant) -> Program:
        if not re.fullmatch(r"[A-Za-z][\w$]*|[_$][\w$]+", self.name, re.ASCII):
            require_identifier(self.name, "a kernel")
        params, arguments = variant.params, variant.arguments
        unit = Unit(target, None if self._ptx is None else parse_version(self._ptx))
        unit.tuning = tuning = directives(variant.bounds, params, unit)
        declared = tuple(_declared(argument, f"{self.name}_{argument.name}") for argument in arguments)
        if nodes.lay_out(declared)[1] > _USUAL_ARGUMENT_BYTES:
            unit.need_version(f"More than {_USUAL_ARGUMENT_BYTES} bytes of arguments", parse_version("8.1"))

        emitter = Emitter(unit)
        builder = Builder(emitter)
        try:
            if arguments:
                builder.comment("Arguments")
            values = [_load(emitter, *pair) for pair in zip(arguments, declared, strict=True)]
            if variant.body(builder, *values) is not None:
                raise BuildError(f"{self.name} returns a value, but a kernel cannot; store it with k.st.")
            builder.ret()
        finally:
            body = emitter.close()

        manifest = Manifest(
            entry=self.name,
            target=str(target),
            ptx_version=str(unit.version),
            params=params,
            arguments=tuple(map(_with_demands, arguments, values)),
            block=tuning.get("reqntid"),
            dynamic_shared=unit.dynamic_shared,
            cluster=tuning.get("reqnctapercluster"),
            fallbacks=tuple(unit.fallbacks),
            grid=declared_grid(variant.bounds, params, arguments),
            dependent=unit.dependent,
            shared_at_launch=unit.shared_at_launch,
        )
        entry = nodes.Function("entry", self.name, declared, body, (), tuple(tuning.items()), "visible")
        items: list[nodes.Variable | nodes.Function] = [*unit.variables, *unit.functions, entry]
        module = nodes.Module(unit.version, str(target), tuple(items), header=self._header(manifest))
        ptx, origins = print_module(module)
        return Program(ptx, f"{self.name}.ptx", manifest, origins)

    def _header(self, manifest: Manifest) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in manifest.params.items())
        lines = [
            f"Generated by ptxgen from {self.name}({settings}); do not edit.",
            self.summary,
            f"Converted in software: {', '.join(manifest.fallbacks)}." if manifest.fallbacks else "",
            f"Launch with {manifest.dynamic_shared} bytes of dynamic shared memory." if manifest.dynamic_shared else "",
        ]
        return "\n".join(filter(None, lines))


@overload
def kernel(function: KernelFunction, /) -> Kernel: ...
@overload
def kernel(
    *, name: str | None = None, ptx: str | None = None, requires: str | None = None, **bounds: Unpack[Bounds]
) -> Callable[[KernelFunction], Kernel]: ...
def kernel(
    function: KernelFunction | None = None,
    /,
    *,
    name: str | None = None,
    ptx: str | None = None,
    requires: str | None = None,
    **bounds: Unpack[Bounds],
) -> Any:
    """Turn a function into a `Kernel`. The other keywords are its launch bounds, such as `block` and `grid`.

    `name` is the entry's name, by default the function's. `ptx` fixes the `.version`, as for an old driver. `requires`
    is the spelling of an instruction that the target must have.
    """
    if function is not None and not callable(function):
        raise InputError(f"Give the block size by name: @kernel(block={function!r}).")
    for option in bounds.keys() - Bounds.__annotations__.keys():
        raise unknown("option of @kernel", option, ["name", "ptx", "requires", *Bounds.__annotations__])

    def mark(function: KernelFunction) -> Kernel:
        marked = Kernel(function, bounds, ptx, requires)
        marked.name = marked.name if name is None else str(name)
        return marked

    return mark(function) if function else mark


def _argument(parameter: inspect.Parameter, annotation: Any) -> Argument:
    name = require_identifier(parameter.name, "an argument")
    generic, (inner, *_) = get_origin(annotation) or annotation, get_args(annotation) or (Any,)
    typed = inner in TYPES.values() and inner is not pred
    if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        if Struct in (generic, inner):
            return _struct(name, get_args(annotation)[1:])
        if generic is TensorMap:
            return Argument(name, TENSOR_MAP)
        if generic is Ptr and (typed or inner is Any):
            return Argument(name, "u64", str(inner) if typed else "any")
        if generic is Reg and typed:
            return Argument(name, str(inner))
    raise BuildError(
        f"Annotate the argument {name} as a pointer or a scalar, such as Ptr[f32] or Reg[u32], "
        "or put it after * to make it a parameter that is fixed while building."
    )


def _struct(name: str, layout: tuple[Any, ...]) -> Argument:
    size, alignment = layout if len(layout) == 2 and all(type(each) is int for each in layout) else (0, 0)
    if not 0 < size <= _LARGEST_STRUCT or alignment not in [1 << power for power in range(9)]:
        raise BuildError(
            f"Annotate {name} as Annotated[Struct, size, alignment], with 1 to {_LARGEST_STRUCT} bytes and a power of "
            "two up to 256."
        )
    return Argument(name, struct_type(size), alignment=alignment)


def _declared(argument: Argument, name: str) -> nodes.Variable:
    if STRUCT.fullmatch(argument.type):
        return nodes.Variable("param", "b8", name, dims=(argument.nbytes,), align=argument.alignment)
    if argument.type == TENSOR_MAP:
        return nodes.Variable("param", "b8", name, dims=(argument.nbytes,), align=64)
    return nodes.Variable("param", str(plain(TYPES[argument.type])), name)


def _with_demands(argument: Argument, value: Reg[Any] | Ptr[Any]) -> Argument:
    if isinstance(value, TensorMap):
        return evolve(argument, tensor_map=value._description)
    if isinstance(value, Ptr) and (demands := value._demands):
        return evolve(argument, alignment=demands.alignment, least_bytes=demands.least_bytes)
    return argument


def _load(emitter: Emitter, argument: Argument, param: nodes.Variable) -> Reg[Any] | Ptr[Any]:
    if argument.type == TENSOR_MAP:
        emitter.unit.need("A tensor map", HOPPER)
        address = compute(emitter, u64, "mov.u64", param.name)
        return TensorMap(compute(emitter, u64, "cvta.param.u64", address._name))
    if STRUCT.fullmatch(argument.type):
        return Struct(
            b8, "param", compute(emitter, u64, "mov.u64", param.name), 0, argument.alignment, range(param.nbytes)
        )
    value = compute(emitter, TYPES[argument.type], f"ld.param.{param.type}", nodes.Address(param.name))
    if argument.points_to is None:
        return value
    base = compute(emitter, u64, "cvta.to.global.u64", value._name)
    return Ptr(TYPES.get(argument.points_to, b8), "global", base, 0, ARGUMENT_ALIGNMENT, demands=Demands(base))

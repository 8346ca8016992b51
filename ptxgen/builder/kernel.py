"""`@kernel`: from a Python function to a program."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, get_args, get_origin, get_type_hints, overload

from ptxgen.builder.builder import Builder
from ptxgen.builder.emitter import At, Emitter, require_identifier
from ptxgen.builder.origin import authors_traceback
from ptxgen.builder.params import Param
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg, compute
from ptxgen.errors import BuildError, InputError, Location, PtxgenError, unknown
from ptxgen.ir import nodes
from ptxgen.ir.printer import print_module
from ptxgen.ir.program import Argument, Manifest, ParamValue, Program
from ptxgen.ir.scope import Symbol
from ptxgen.isa.targets import Dim3, Dims, Target, as_dim3, get_target
from ptxgen.isa.types import TYPES, b8, plain, pred, u64

KernelFunction = Callable[..., None]
Block = Dims | Callable[..., Dims] | None


class Kernel:
    """A kernel function. Its first argument is the builder, the other positional ones are passed at launch."""

    def __init__(self, function: KernelFunction, block: Block) -> None:
        self.name = function.__name__
        self.summary = " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
        self._function = function
        self._block = block

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    def __call__(self, *arguments: object, **params: object) -> None:
        raise InputError(f"A kernel is not called. Use device.load({self.name}.build(device.target)).launch(...).")

    @cached_property
    def _signature(self) -> tuple[tuple[Argument, ...], dict[str, Param]]:
        try:
            hints = get_type_hints(self._function)
        except NameError as error:
            raise BuildError(f"An annotation of {self.name} cannot be resolved: {error}; import it.") from None
        parameters = list(inspect.signature(self._function).parameters.values())
        if not parameters or parameters[0].kind is parameters[0].KEYWORD_ONLY:
            raise BuildError(f"{self.name} must take the builder first: def {self.name}(k: Builder, ...).")
        arguments = tuple(_argument(p, hints.get(p.name)) for p in parameters[1:] if p.kind is not p.KEYWORD_ONLY)
        return arguments, {p.name: Param.of(p, hints.get(p.name)) for p in parameters if p.kind is p.KEYWORD_ONLY}

    @property
    def defaults(self) -> dict[str, ParamValue | None]:
        """The keyword-only parameters; None marks one that must be given."""
        return {name: param.default for name, param in self._signature[1].items()}

    def _param(self, name: str) -> Param:
        params = self._signature[1]
        if name not in params:
            raise unknown("parameter", name, params)
        return params[name]

    def _build_from_text(self, target: Target, texts: Mapping[str, str]) -> Program:
        """`build`, with the parameters as a command line gives them."""
        return self.build(target, **{name: self._param(name).parse(text) for name, text in texts.items()})

    def _bind(self, given: Mapping[str, ParamValue]) -> dict[str, ParamValue]:
        values = self.defaults | {name: self._param(name).check(value) for name, value in given.items()}
        if missing := [name for name, value in values.items() if value is None]:
            raise InputError(f"{self.name} has no default for {', '.join(missing)}; give a value.")
        return {name: value for name, value in values.items() if value is not None}

    def build(self, target: Target | str, /, **params: ParamValue) -> Program:
        """The PTX for one target and one choice of parameters, with its manifest."""
        target = get_target(target)
        try:
            return self._build(target, self._bind(params))
        except PtxgenError as error:
            traceback, line = authors_traceback(error.__traceback__)
            if line or isinstance(error, BuildError):
                code = inspect.unwrap(self._function).__code__
                error.where = (line or Location(code.co_filename, code.co_firstlineno)).quote(self.name)
            raise error.with_traceback(traceback) from None

    def _build(self, target: Target, params: dict[str, ParamValue]) -> Program:
        require_identifier(self.name, "a kernel")
        arguments = self._signature[0]
        block = _block(self._block(**params) if callable(self._block) else self._block, target)
        declared = tuple(nodes.Variable("param", str(plain(TYPES[a.type])), f"{self.name}_{a.name}") for a in arguments)

        emitter = Emitter(target)
        builder = Builder(emitter)
        try:
            if arguments:
                builder.comment("Arguments")
            values = [_load(emitter, *pair) for pair in zip(arguments, declared, strict=True)]
            if self._function(builder, *values, **params) is not None:
                raise BuildError(f"{self.name} returns a value, but a kernel cannot; store it with k.st.")
            builder.ret()
        finally:
            emitter.region.is_open = False

        manifest = Manifest(
            self.name, str(target), str(emitter.version), params, arguments, block, emitter.dynamic_shared
        )
        body = nodes.Block((*emitter.registers(), *emitter.statements))
        entry = nodes.Function(
            "entry", self.name, declared, body, (), (("reqntid", block),) if block else (), "visible"
        )
        module = nodes.Module(emitter.version, str(target), (*emitter.shared, entry), header=self._header(manifest))
        ptx, origins = print_module(module)
        return Program(ptx, f"{self.name}.ptx", manifest, origins)

    def _header(self, manifest: Manifest) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in manifest.params.items())
        lines = [
            f"Generated by ptxgen from {self.name}({settings}); do not edit.",
            self.summary,
            f"Launch with {manifest.dynamic_shared} bytes of dynamic shared memory." if manifest.dynamic_shared else "",
        ]
        return "\n".join(filter(None, lines))


@overload
def kernel(function: KernelFunction, /) -> Kernel: ...
@overload
def kernel(*, block: Block = None) -> Callable[[KernelFunction], Kernel]: ...
def kernel(function: KernelFunction | None = None, /, *, block: Block = None) -> Any:
    """Mark a kernel function. `block` fixes the threads of a block; it may be a function of the parameters."""
    if function is not None and not callable(function):
        raise InputError(f"Give the block size by name: @kernel(block={function!r}).")
    return Kernel(function, block) if function else lambda function: Kernel(function, block)


def _argument(parameter: inspect.Parameter, annotation: Any) -> Argument:
    name = require_identifier(parameter.name, "an argument")
    generic, (inner, *_) = get_origin(annotation) or annotation, get_args(annotation) or (Any,)
    typed = inner in TYPES.values() and inner is not pred
    if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        if generic is Ptr and (typed or inner is Any):
            return Argument(name, "u64", str(inner) if typed else "any")
        if generic is Reg and typed:
            return Argument(name, str(inner))
    raise BuildError(
        f"Annotate the argument {name} as a pointer or a scalar, such as Ptr[f32] or Reg[u32], "
        "or put it after * to make it a parameter that is fixed while building."
    )


def _load(emitter: Emitter, argument: Argument, param: nodes.Variable) -> Reg[Any] | Ptr[Any]:
    value = compute(emitter, TYPES[argument.type], f"ld.param.{param.type}", At(Symbol(param.name, "param")))
    if argument.points_to is None:
        return value
    return Ptr(TYPES.get(argument.points_to, b8), "global", compute(emitter, u64, "cvta.to.global.u64", value))


def _block(block: Dims | None, target: Target) -> Dim3 | None:
    if block is None:
        return None
    threads = as_dim3("block", block, 1, target.max_block)
    if math.prod(threads) > target.max_threads:
        raise BuildError(f"A block of {threads} has {math.prod(threads)} threads; the limit is {target.max_threads}.")
    return threads

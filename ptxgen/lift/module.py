"""A PTX module as a Python file: its imports, its device functions and its kernels.

No text of the PTX becomes code. A name is reduced to an identifier that is not in use, and any other text is quoted.
"""

import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ptxgen.builder.builder import Builder
from ptxgen.builder.emitter import Emitter
from ptxgen.builder.pointers import ARGUMENT_ALIGNMENT, Ptr
from ptxgen.builder.printing import SYSTEM_CALLS
from ptxgen.builder.unit import Unit
from ptxgen.builder.values import fresh
from ptxgen.errors import InputError, UnsupportedError
from ptxgen.ir import nodes
from ptxgen.ir.arguments import Uses
from ptxgen.ir.check import check_header
from ptxgen.ir.initializers import Reference, read_initializer
from ptxgen.ir.program import TENSOR_MAP, Argument, Manifest, Program
from ptxgen.ir.scope import walk
from ptxgen.isa.types import TYPES, Type, b8, f32, f64, is_integer, u32, u64
from ptxgen.lift.body import Body, Line, without_unused
from ptxgen.lift.calls import Calls
from ptxgen.lift.expressions import Bits, Expression, Writer, bits_of, constant, listed, unsigned
from ptxgen.lift.linking import function_addresses, reachable
from ptxgen.lift.operations import Names, Operation

_WIDTH = 120
_IMPORTS = ("Builder", "Ptr", "Reg", "Struct", "TensorMap", *sorted([*TYPES, "func", "kernel"]))
_STANDARD_IMPORTS = {"math": "import math", "Annotated": "from typing import Annotated"}
_MAP_OPTIONS = ("box", "swizzle", "l2_promotion", "steps", "fill", "padded")
_MOST_ALIGNMENT = 1024


class _Callee(NamedTuple):
    name: str
    inputs: list[Type]
    variables: list[nodes.Variable]
    outputs: list[Type]


def lift(program: Program, entry: str | None = None, shared: int | None = None) -> str:
    """Return Python source with a kernel function for `entry`, or by default for every kernel.

    `shared` is the size of the dynamic shared memory, which PTX does not state. A manifest gives that too, with the
    arguments' types and the grid.
    """
    check_header(program)
    if program.module.address_size != 64:
        raise UnsupportedError("The builder writes 64-bit addresses only.", f"{program.source}:")
    kernels = [program.entry(entry)] if entry else list(program.module.entries.values())
    if not kernels:
        raise InputError(f"{program.source} has no kernel to lift; it needs an .entry.")
    return _Module(program, kernels, shared).text()


class _Module:
    def __init__(self, program: Program, kernels: Sequence[nodes.Function], shared: int | None) -> None:
        self._program, self._kernels, self._names = program, kernels, Names()
        manifest = program.manifest
        is_sized = manifest and not manifest.shared_at_launch and len(program.module.entries) == 1
        self._shared = shared or (manifest.dynamic_shared if manifest and is_sized else None)
        self._callees: dict[str, _Callee] = {}
        self._definitions: list[str] = []
        self._has_own_kernel = any(kernel.name == "kernel" for kernel in kernels)
        reached = {
            item.name: item
            for kernel in kernels
            for item in reachable(program, kernel)
            if isinstance(item, nodes.Function)
        }
        self._titles = {
            name: name if name == "kernel" and self._has_own_kernel else self._names.new(name) for name in reached
        }

    def text(self) -> str:
        for kernel in self._kernels:
            try:
                self._kernel(kernel)
            except UnsupportedError as error:
                if len(self._kernels) > 1:
                    error.message += f"\nIt is in the kernel {kernel.name}; lift another alone, as FILE.ptx:ENTRY."
                raise
        code = "\n\n\n".join(self._definitions)
        used = set(re.findall(r'(?<![\w."])\w+', code)) - ({"kernel"} if self._has_own_kernel else set())
        standard = [line for name, line in _STANDARD_IMPORTS.items() if name in used]
        ours = ["import ptxgen"] * self._has_own_kernel
        ours += [_wrapped(Line(0, f"from ptxgen import ({', '.join(name for name in _IMPORTS if name in used)})"), 0)]
        ours[-1] = ours[-1] if "\n" in ours[-1] else re.sub(r"[()]", "", ours[-1])
        sections = [
            f'"""Lifted by ptxgen from PTX for {self._program.target}."""',
            "\n".join(standard),
            "\n".join(ours),
        ]
        return "\n\n".join(filter(None, sections)) + f"\n\n\n{code}\n"

    def _variables(self, function: nodes.Function) -> list[nodes.Variable]:
        """Return the variables in memory that a function or its callees name, without the callees' local ones."""
        own = {id(statement) for statement, _ in walk(self._program.scope, function)}
        found = [item for item in reachable(self._program, function) if isinstance(item, nodes.Variable)]
        return [v for v in found if v.space != "param" and (v.space != "local" or id(v) in own)]

    def _builder(self) -> Builder:
        return Builder(Emitter(Unit(self._program.target)))

    def _kernel(self, entry: nodes.Function) -> None:
        program, names, builder = self._program, Names(self._names), self._builder()
        uses, manifest = Uses(program, entry), program.manifest
        manifest = manifest if manifest and manifest.entry == entry.name else None
        arguments = manifest.arguments if manifest else uses.arguments(entry)
        titles = [names.new(argument.name) for argument in arguments]
        variables = self._variables(entry)
        symbols = {id(variable): names.new(_short(variable.name)) for variable in variables}
        symbols |= {
            id(param): title for param, title in zip(entry.params, titles, strict=True) if uses.is_struct(param)
        }
        body, parameters, lines = Body(program, entry, symbols, names), [], []
        inputs = iter(body.inputs)
        for param, argument, title in zip(entry.params, arguments, titles, strict=True):
            web = None if id(param) in symbols else next(inputs)
            annotation, value = _argument(builder, argument, param, web.type if web and not manifest else None)
            parameters.append(f"{title}: {annotation}")
            body.known[web.name if web else title] = Expression(title, value)
            if described := argument.tensor_map:
                settings = ", ".join(f"{key}={constant(getattr(described, key)).text}" for key in _MAP_OPTIONS)
                lines.append(Line(0, f"k.describe({title}, element={TYPES[described.element]}, {settings})"))
        lines += self._declarations(builder, body, variables, symbols, uses)
        lines += body.write(builder, lambda calls, op: self._call(calls, op, body, symbols))
        renaming = {argument.name: title for argument, title in zip(arguments, titles, strict=True)}
        keywords = ", ".join(
            f"{key}={constant(value).text}"
            for key, value in _options(entry, self._titles[entry.name], manifest, renaming)
        )
        decorator = f"@{'ptxgen.' * self._has_own_kernel}kernel" + f"({keywords})" * bool(keywords)
        self._define(decorator, self._titles[entry.name], parameters, "None", lines)

    def _function(self, function: nodes.Function) -> _Callee:
        if function.name in self._callees:
            return self._callees[function.name]
        names, builder, variables = Names(self._names), self._builder(), self._variables(function)
        symbols = {id(variable): names.new(_short(variable.name)) for variable in variables}
        body, parameters = Body(self._program, function, symbols, names), []
        for position, web in enumerate(body.inputs):
            body.known[web.name] = Expression(title := names.new(f"x{position}"), fresh(builder._emitter, web.type))
            parameters.append(f"{title}: Reg[{web.type}]")
        passed = [variable for variable in variables if variable.space != "local"]
        for variable in passed:
            title, address = symbols[id(variable)], fresh(builder._emitter, u32 if variable.space == "shared" else u64)
            body.known[title] = Expression(title, Ptr(b8, variable.space, address))
            parameters.append(f"{title}: Ptr[b8]")
        outputs = [web.type for web in body.outputs]
        callee = _Callee(self._titles[function.name], [web.type for web in body.inputs], passed, outputs)
        self._callees[function.name] = callee
        own = [variable for variable in variables if variable.space == "local"]
        lines = self._declarations(builder, body, own, symbols, Uses(self._program, function))
        lines += body.write(builder, lambda calls, op: self._call(calls, op, body, symbols))
        results = ", ".join(f"Reg[{type_}]" for type_ in outputs) or "None"
        self._define(
            "@func", self._titles[function.name], parameters, f"tuple[{results}]" if outputs[1:] else results, lines
        )
        return callee

    def _call(self, calls: Calls, op: Operation, body: Body, symbols: dict[int, str]) -> Expression:
        function = getattr(self._program.scope.find(op.target), "declaration", None)
        assert isinstance(function, nodes.Function)
        types = SYSTEM_CALLS[op.target][0] if function.body is None else self._function(function).inputs
        operands = [calls.operand(x, type_) for x, type_ in zip(op.sources, types, strict=True)]
        arguments = [calls.number(x, type_) for x, type_ in zip(operands, types, strict=True)]
        if function.body is None:
            return calls.call("system_call", constant(op.target), *arguments)
        callee = self._function(function)
        for variable in callee.variables:
            arguments.append(calls.pointer(body.known[symbols[id(variable)]], variable.space, b8, 0, afresh=False))
        results = tuple(fresh(calls.k.value._emitter, type_) for type_ in callee.outputs)
        text = f"{callee.name}({', '.join(['k', *(x.text for x in arguments)])})"
        return Expression(text, results if len(results) > 1 else results[0] if results else None)

    def _declarations(
        self, builder: Builder, body: Body, variables: Sequence[nodes.Variable], symbols: dict[int, str], uses: Uses
    ) -> list[Line]:
        writer, lines = Writer(builder), []
        dynamic = [v for v in variables if v.space == "shared" and None in v.dims]
        for variable in sorted(variables, key=lambda variable: variable in dynamic):
            title = symbols[id(variable)]
            if variable in dynamic[1:]:  # All of them start at one address.
                body.known[title] = body.known[symbols[id(dynamic[0])]]
                continue
            align = max(v.alignment for v in (dynamic if variable in dynamic else [variable]))
            made = self._declaration(writer, variable, uses.element(variable), min(align, _MOST_ALIGNMENT))
            body.known[title] = Expression(title, made.value)
            lines.append(Line(0, f"{title} = {made.text}"))
        return lines

    def _declaration(self, writer: Writer, variable: nodes.Variable, element: Type, align: int) -> Expression:
        options = {"align": constant(align)}
        if variable.space == "shared" and None in variable.dims:
            return writer.call(
                "shared", constant(b8), constant(self._shared or None), **options, dynamic=constant(True)
            )
        if variable.type not in TYPES or variable.linkage == "extern":
            raise UnsupportedError(
                f"{variable.name} is a texture or is defined elsewhere, so the builder cannot declare it."
            )
        declared, (count, values) = TYPES[variable.type], read_initializer(variable, self._program.source)
        size = max(1, count) * declared.bits // 8
        element = b8 if size % (element.bits // 8) else element
        width, name = element.bits // 8, variable.space + "_" * (variable.space == "global")
        if not values and variable.space != "const":
            return writer.call(name, constant(element), constant(size // width), **options)
        data = bytearray(size)
        for position, value in values:
            number = self._resolved(variable, value) if isinstance(value, Reference) else value
            start = position * declared.bits // 8
            data[start : start + declared.bits // 8] = bits_of(number, declared).bits.to_bytes(
                declared.bits // 8, "little"
            )
        words = [int.from_bytes(data[start : start + width], "little") for start in range(0, size, width)]
        if element not in (f32, f64) or any(math.isnan(nodes.Float(word, element.bits).value) for word in words):
            element = unsigned(element.bits)
        return writer.call(
            name, constant(element), listed(writer.number(Bits(word), element) for word in words), **options
        )

    def _resolved(self, variable: nodes.Variable, reference: Reference) -> int:
        if (address := function_addresses(self._program).get(reference.name)) is None:
            raise UnsupportedError(
                f"{variable.name} starts with the address of {reference.name}, which the builder cannot write."
            )
        return reference.select(address)

    def _define(self, decorator: str, name: str, parameters: Sequence[str], result: str, lines: Sequence[Line]) -> None:
        parameters = ["k: Builder", *parameters]
        header = f"def {name}({', '.join(parameters)}) -> {result}:"
        if len(header) > _WIDTH:
            header = "\n".join([f"def {name}(", *(f"    {each}," for each in parameters), f") -> {result}:"])
        body = [_wrapped(line, 1) for line in without_unused(lines) or [Line(0, "pass")]]
        self._definitions.append("\n".join([_wrapped(Line(0, decorator), 0), header, *body]))


def _options(
    entry: nodes.Function, title: str, manifest: Manifest | None, renaming: Mapping[str, str]
) -> Iterator[tuple[str, object]]:
    """Yield the keywords of `@kernel`. `renaming` gives each argument's name in the Python."""
    tuning = dict(entry.tuning)
    if title != entry.name:
        yield "name", entry.name
    for directive, option in (("reqntid", "block"), ("reqnctapercluster", "cluster")):
        if sizes := tuning.get(directive):
            yield option, sizes[0] if math.prod(sizes) == sizes[0] else sizes
    if "maxntid" in tuning and "reqntid" not in tuning:
        yield "max_threads", math.prod(tuning["maxntid"])
    if "minnctapersm" in tuning and tuning.keys() & {"reqntid", "maxntid"}:
        yield "min_blocks", tuning["minnctapersm"][0]
    if "maxnreg" in tuning:
        yield "max_registers", min(max(tuning["maxnreg"][0], 24), 255)
    if manifest and manifest.grid:
        yield "grid", tuple(re.sub(r"\w+\b(?!\()", lambda x: renaming.get(x[0], x[0]), t) for t in manifest.grid.texts)
    if manifest and manifest.dependent:
        yield "dependent", True


def _short(name: str) -> str:
    """Return the last part of a mangled C++ name, such as "copy" of "_ZZ6kernelE4copy", or any other name whole."""
    ends = (found for found in re.finditer(r"(?=(\d+)([A-Za-z_]\w*?)E?$)", name) if int(found[1]) == len(found[2]))
    return next((found[2] for found in ends if name.startswith("_Z")), name)


def _argument(builder: Builder, argument: Argument, param: nodes.Variable, wanted: Type | None) -> tuple[str, Any]:
    """Return an argument's annotation, and a value of its kind. `wanted` is the type that the kernel reads it as."""
    address = fresh(builder._emitter, u64)
    if argument.type == TENSOR_MAP:
        return "TensorMap", Ptr(b8, "generic", address)
    if argument.type not in TYPES:
        return f"Annotated[Struct, {param.nbytes}, {param.alignment}]", Ptr(b8, "param", address, 0, param.alignment)
    if argument.points_to:
        element = TYPES.get(argument.points_to, b8)
        return f"Ptr[{element}]", Ptr(element, "global", address, 0, ARGUMENT_ALIGNMENT)
    type_ = TYPES[argument.type]
    if wanted and (type_.kind == "bits" or (is_integer(type_) and is_integer(wanted))):
        type_ = wanted
    return f"Reg[{type_}]", fresh(builder._emitter, type_)


def _wrapped(line: Line, extra_depth: int) -> str:
    """Return the line indented and, if it is long, with the arguments of its outermost call on lines of their own."""
    indent = "    " * (line.depth + extra_depth)
    if len(indent + line.text) <= _WIDTH or not (call := re.fullmatch(r"([^(]*\()(.*)(\):?)", line.text)):
        return indent + line.text
    pieces = re.sub(r'"[^"]*"|\([^()]{1,60}\)|(?<!,) ', lambda found: found[0].replace(" ", "\0"), call[2])
    inner = textwrap.wrap(
        pieces,
        _WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
        initial_indent=indent + "    ",
        subsequent_indent=indent + "    ",
    )
    return "\n".join([indent + call[1], *inner, indent + call[3]]).replace("\0", " ")

"""`k.printf`, and calls of the other functions that the driver provides."""

from collections.abc import Sequence
from typing import Any, Literal

from ptxgen.builder.convert.convert import Conversions
from ptxgen.builder.memory import Memory
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg, as_guard, as_operand, fresh
from ptxgen.errors import BuildError, unknown
from ptxgen.ir import nodes
from ptxgen.isa.printf import MAX_ARGUMENTS, Conversion, has_stray_percent, pieces
from ptxgen.isa.types import Type, f32, f64, is_integer, pred, raw, s32, sized, u8, u32, u64

SYSTEM_CALLS: dict[str, tuple[tuple[Type, ...], Type | None]] = {
    "vprintf": ((u64, u64), u32),
    "malloc": ((u64,), u64),
    "free": ((u64,), None),
    "__assertfail": ((u64, u64, u32, u64, u64), None),
}
"""The types of each function's arguments, and of its result."""


def _prototype(name: str) -> nodes.Function:
    types, result = SYSTEM_CALLS[name]
    params = tuple(nodes.Variable("param", str(raw(type_)), f"argument{i}") for i, type_ in enumerate(types))
    results = (nodes.Variable("param", str(raw(result)), "result"),) if result else ()
    return nodes.Function("func", name, params, None, results, linkage="extern")


class Printing(Memory, Conversions):
    def printf(self, text: str, *values: Reg[Any] | Ptr[Any] | float, when: Reg[pred] | None = None) -> None:
        """Print to the host's standard output, as C does. `%d`, `%u` and `%x` take any width, and `%f` any float."""
        if not isinstance(text, str) or "\0" in text or has_stray_percent(text):
            raise BuildError(f"k.printf takes a format such as 'x = %f\\n', not {text!r}; write %% for a percent sign.")
        parts = list(pieces(text))
        places = [i for i, part in enumerate(parts) if isinstance(part, Conversion)]
        if len(places) != len(values) or len(values) > MAX_ARGUMENTS:
            raise BuildError(
                f"This format takes {len(places)} values, and was given {len(values)}; the limit is {MAX_ARGUMENTS}."
            )
        buffer, offset = self.local(u8, 8 * max(1, len(values))), 0
        for place, value in zip(places, values, strict=True):
            conversion = parts[place]
            assert isinstance(conversion, Conversion)
            register = self._printable(conversion, value)
            size = register.type.bits // 8
            offset += -offset % size
            self.st((buffer + offset).view(register.type), register)
            offset += size
            if not conversion.is_float and conversion.letter != "p":
                parts[place] = conversion._replace(
                    length="ll" if size == 8 else conversion.length * (conversion.size == 4)
                )
        spelled = "".join(part.replace("%", "%%") if isinstance(part, str) else str(part) for part in parts)
        pointers = self.global_(u8, [*spelled.encode(errors="replace"), 0], align=1), buffer
        self._system_call("vprintf", [self.cvta(pointer).address for pointer in pointers], when)

    def system_call(
        self, name: Literal["vprintf", "malloc", "free", "__assertfail"], *arguments: Reg[Any] | int
    ) -> Any:
        """Call one of the functions that the driver links into every module, and return its result, if it has one.

        Addresses are generic, as u64. `malloc` returns one, or 0 if the device's heap is full.
        """
        if name not in SYSTEM_CALLS:
            raise BuildError(unknown("system call", name, SYSTEM_CALLS).message)
        if len(arguments) != len(types := SYSTEM_CALLS[name][0]):
            raise BuildError(f"{name} takes ({', '.join(map(str, types))}); it was given {len(arguments)} arguments.")
        return self._system_call(name, arguments, None)

    def _system_call(self, name: str, arguments: Sequence[Reg[Any] | int], when: Reg[pred] | None) -> Reg[Any] | None:
        emitter, (types, returned) = self._emitter, SYSTEM_CALLS[name]
        if (prototype := _prototype(name)) not in emitter.unit.functions:
            emitter.unit.functions.insert(0, prototype)
        sources = nodes.Arguments(tuple(as_operand(emitter, x, t) for x, t in zip(arguments, types, strict=True)))
        result = None if returned is None else fresh(emitter, returned)
        results = [] if result is None else [nodes.Arguments((result._name,))]
        emitter.emit("call", *results, name, sources, guard=as_guard(emitter, when))
        return result

    def _printable(self, conversion: Conversion, value: Any) -> Reg[Any]:
        """Return a value as C would pass it to `printf`: an f64, or an integer of 32 or 64 bits."""
        if conversion.letter == "s":
            raise BuildError("k.printf has no %s, since a kernel has no strings; put the text in the format.")
        if isinstance(value, Ptr) and conversion.letter in "pxX":
            value = self.cvta(value).address if conversion.letter == "p" else value.address
        if not isinstance(value, Reg):
            value = self.mov(f64 if conversion.is_float else sized("signed", 64), value)
        type_ = value.type
        if type_ is pred:
            value, type_ = self.selp(self.mov(u32, 1), 0, value), u32
        if type_.kind == "bits" and type_.bits <= 64:
            value = value.view(type_ := sized("unsigned", type_.bits))
        if conversion.is_float and type_.kind == "float" and type_.lanes == 1:
            single = value.view(f32) if type_.bits == 32 else value if type_ is f64 else self.convert(f32, value)
            return single if type_ is f64 else self.cvt(f64, single)
        if conversion.is_float or not is_integer(type_) or (conversion.letter == "p" and type_.bits != 64):
            way_out = "use %f, %e or %g" if type_.kind == "float" else "use %d, %u or %x"
            way_out = way_out if type_.lanes == 1 else "unpack it, or print its bits with %x and x.view"
            raise BuildError(f"{conversion} cannot print a {type_}; {way_out}.")
        return value if type_.bits >= 32 else self.cvt(s32, value)

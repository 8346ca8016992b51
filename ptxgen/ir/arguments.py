"""Telling from a kernel's instructions what its parameters are, for PTX that comes without a manifest."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from ptxgen.ir import nodes
from ptxgen.ir.program import TENSOR_MAP, Argument, Program, struct_type
from ptxgen.ir.scope import walk
from ptxgen.isa.types import TYPES, Type, sized

_MAP_SHAPE = 128, 64
"""The size and the least alignment of a tensor map."""
_COPIES = ("mov", "cvta", "selp")
_SUMS = ("add", "sub", "and", "or")
_FLOAT_ARITHMETIC = re.compile(r"(?!cvt|mma|wgmma|wmma|set)\w+\..*\b(f32|f64)$")


class Uses:
    """How addresses flow through a function, regardless of the order of its instructions."""

    def __init__(self, program: Program, function: nodes.Function) -> None:
        self._copied: dict[Hashable, list[Hashable]] = defaultdict(list)
        self._summed: dict[Hashable, list[Hashable]] = defaultdict(list)
        self._readers: dict[Hashable, list[str]] = defaultdict(list)
        self._addresses: set[Hashable] = set()
        self._accesses: dict[Hashable, list[tuple[Type, Hashable]]] = defaultdict(list)
        self._floats: set[Hashable] = set()
        for statement, scope in walk(program.scope, function):
            if isinstance(statement, nodes.Instruction):
                symbols = [[s for s in map(scope.find, nodes.names_among([x])) if s] for x in statement.operands]
                keys: list[list[Hashable]] = [
                    [s.key if s.space == "reg" else id(s.declaration) for s in each] for each in symbols
                ]
                self._note(statement, keys)

    def _note(self, instruction: nodes.Instruction, keys: list[list[Hashable]]) -> None:
        spelling, (opcode, *words) = instruction.spelling, instruction.spelling.split(".")
        if _FLOAT_ARITHMETIC.match(spelling):
            self._floats.update(key for each in keys for key in each)
        is_parameter = spelling.startswith(("ld.param", "st.param"))
        for position, (operand, found) in enumerate(zip(instruction.operands, keys, strict=True)):
            for key in found if position or isinstance(operand, nodes.Address) else ():
                self._readers[key].append(spelling)
                if opcode in _COPIES or is_parameter:
                    self._copied[key] += keys[0] if position else []
                elif opcode in _SUMS or (opcode == "mad" and position == len(keys) - 1):
                    self._summed[key] += keys[0]
            if position and spelling.startswith("cvta.to.global"):
                self._addresses.update(found)
            if found and isinstance(operand, nodes.Address) and not is_parameter:
                self._addresses.add(found[0])
                if opcode in ("ld", "st", "atom", "red") and words[-1] in TYPES and (value := keys[1 - position]):
                    self._accesses[found[0]].append((TYPES[words[-1]], value[0]))

    def _reach(self, starts: Iterable[Hashable], *, through_sums: bool = True) -> set[Hashable]:
        found = list(seen := set(starts))
        for key in found:
            following = {*self._copied.get(key, ()), *(self._summed.get(key, ()) if through_sums else ())} - seen
            seen |= following
            found += following
        return seen

    def element(self, variable: nodes.Variable) -> Type:
        """Return the type that is loaded and stored through a pointer: a float if it always is one, and else bits."""
        accesses = [access for key in self._reach([id(variable)]) for access in self._accesses.get(key, ())]
        widths = Counter(type_.bits for type_, _ in accesses)
        bits = min(widths, default=8)
        is_float = len(widths) == 1 and bits in (32, 64) and all(value in self._floats for _, value in accesses)
        return TYPES[f"f{bits}"] if is_float else sized("bits", min(bits, 64))

    def arguments(self, entry: nodes.Function) -> list[Argument]:
        """Return a kernel's arguments. A 64-bit integer that may be a pointer counts as one."""
        wide = [p for p in entry.params if not self.is_struct(p) and p.type in ("u64", "s64", "b64")]
        certain = [
            id(p) for p in wide if ".ptr" in p.attributes or self._reach([id(p)], through_sums=False) & self._addresses
        ]
        unexplained = self._addresses - self._reach(certain)
        found, names = [], set[str]()
        for position, param in enumerate(entry.params):
            name = param.name.removeprefix(f"{entry.name}_")
            if not re.fullmatch(r"(?!param_\d|arg\d)[A-Za-z]\w*", name, re.ASCII) or name in names:
                name = f"arg{position}"
            names.add(name)
            if self.is_struct(param):
                found.append(Argument(name, TENSOR_MAP if self._is_tensor_map(param) else struct_type(param.nbytes)))
            elif id(param) in certain or (param in wide and self._may_point(param, unexplained)):
                found.append(Argument(name, "u64", str(self.element(param))))
            else:
                found.append(Argument(name, param.type))
        return found

    def _may_point(self, param: nodes.Variable, unexplained: set[Hashable]) -> bool:
        reached = self._reach([id(param)])
        opcodes = {spelling.partition(".")[0] for key in reached for spelling in self._readers.get(key, ())}
        return bool(reached & unexplained) or (
            opcodes <= {*_COPIES, *_SUMS, "ld", "st", "call"} and not reached & self._addresses
        )

    def is_struct(self, param: nodes.Variable) -> bool:
        """Whether a parameter is read through its address, as an array is, and not as one number."""
        is_addressed = any(not reader.startswith("ld.") for reader in self._readers.get(id(param), ()))
        return bool(param.dims) or param.vector > 1 or is_addressed

    def _is_tensor_map(self, param: nodes.Variable) -> bool:
        """Whether a parameter has a tensor map's shape, and is used only through its generic address."""
        own = self._readers.get(id(param), [])
        if param.nbytes != _MAP_SHAPE[0] or param.alignment < _MAP_SHAPE[1] or any(r.startswith("ld.") for r in own):
            return False
        addresses = self._copied.get(id(param), []) if any(r.startswith("mov.") for r in own) else []
        return all(reader.startswith("cvta.param") for key in addresses for reader in self._readers.get(key, ()))

"""What a kernel's text and manifest say about launching it, and the checks on a launch's shape."""

import math
import numbers
from collections.abc import Mapping, Sequence

from attrs import frozen

from ptxgen.errors import InputError
from ptxgen.ir import nodes
from ptxgen.ir.program import Argument, Manifest, Program
from ptxgen.isa.needs import HOPPER
from ptxgen.isa.targets import MAX_CLUSTER, Dim3, Dims, Target, as_dim3
from ptxgen.runtime.backend import Shape

BYTES = "bytes"
"""The type of an argument that is neither a number nor a pointer."""


def _from_text(param: nodes.Variable) -> Argument:
    if param.dims or param.vector > 1:
        return Argument(param.name, BYTES)
    words = " ".join(param.attributes).replace(".", " ").split()
    alignment = int(words[words.index("align") + 1], 0) if "align" in words[:-1] else 1
    return Argument(param.name, param.type, "any" if "ptr" in words else None, alignment)


@frozen
class Signature:
    name: str
    arguments: Sequence[Argument]
    sizes: Sequence[int]
    tuning: Mapping[str, tuple[int, ...]]
    most_shared: int
    target: Target
    manifest: Manifest | None = None

    @classmethod
    def of_ptx(cls, program: Program, name: str, target: Target, max_shared: int) -> "Signature":
        manifest, entry = program.manifest, program.entry(name)
        manifest = manifest if manifest and manifest.entry == entry.name else None
        arguments = manifest.arguments if manifest else tuple(map(_from_text, entry.params))
        sizes, (_, static) = [param.nbytes for param in entry.params], nodes.lay_out(program.shared_variables(entry))
        return cls(name, arguments, sizes, dict(entry.tuning), max_shared - static, target, manifest)

    @classmethod
    def of_cubin(cls, name: str, sizes: Sequence[int], target: Target, most_shared: int) -> "Signature":
        types = [f"b{8 * size}" if size in (1, 2, 4, 8) else BYTES for size in sizes]
        return cls(name, [Argument(f"arg{n}", t) for n, t in enumerate(types)], sizes, {}, most_shared, target)

    def check_count(self, count: int) -> None:
        if count != len(self.arguments):
            names = ", ".join(argument.name for argument in self.arguments)
            raise InputError(f"{self.name} takes {len(self.arguments)} arguments ({names}); it was given {count}.")

    def grid(self, values: Sequence[object]) -> Dim3:
        if not (self.manifest and self.manifest.grid):
            raise InputError(f"{self.name} does not declare its grid; give one, such as grid=4.")
        self.check_count(len(values))
        named = {argument.name: value for argument, value in zip(self.arguments, values, strict=True)}
        return as_dim3("grid", self.manifest.grid.evaluate(named), 0, self.target.max_grid)

    def shape(
        self, grid: Dims, block: Dims | None, shared: int | None, cluster: Dims | None, dependent: bool | None
    ) -> Shape:
        blocks, group = as_dim3("grid", grid, 0, self.target.max_grid), self._cluster(cluster)
        if group and any(count % each for count, each in zip(blocks, group, strict=True)):
            raise InputError(f"{self.name} runs in clusters of {group}; round its grid of {blocks} up to whole ones.")
        if dependent is None:
            dependent = self.manifest is not None and self.manifest.dependent
        if dependent:
            HOPPER.require("A dependent launch", self.target)
        return Shape(blocks, self.block(block), self.shared(shared), group, bool(dependent))

    def _cluster(self, cluster: Dims | None) -> Dim3 | None:
        required, limits = self.tuning.get("reqnctapercluster"), (MAX_CLUSTER,) * 3
        if cluster is None and not required:
            if "explicitcluster" in self.tuning:
                raise InputError(f"{self.name} runs in clusters; give their size, such as cluster=2.")
            return None
        HOPPER.require("A cluster", self.target)
        group = as_dim3("cluster", required or () if cluster is None else cluster, 1, limits)
        if required and group != as_dim3("cluster", required, 1, limits):
            raise InputError(f"{self.name} must be launched with a cluster of {required}, not {group}.")
        if math.prod(group) > (limit := min(MAX_CLUSTER, *self.tuning.get("maxclusterrank") or limits)):
            raise InputError(f"{self.name} has clusters of {group}; the limit is {limit} blocks.")
        return group

    def block(self, block: Dims | None) -> Dim3:
        required = self.tuning.get("reqntid") or (self.manifest.block if self.manifest else None)
        if block is None and required is None:
            raise InputError(f"{self.name} does not fix its block size; give one, such as block=128.")
        threads = as_dim3("block", required or () if block is None else block, 1, self.target.max_block)
        if required and threads != as_dim3("block", required, 1, self.target.max_block):
            raise InputError(f"{self.name} must be launched with a block of {required}, not {threads}.")
        limit = min(self.target.max_threads, math.prod(self.tuning.get("maxntid") or [self.target.max_threads]))
        if math.prod(threads) > limit:
            raise InputError(f"A block of {threads} has {math.prod(threads)} threads; {self.name} allows {limit}.")
        return threads

    def shared(self, shared: int | None) -> int:
        least, most = self.manifest.dynamic_shared if self.manifest else 0, self.most_shared
        if shared is None and self.manifest and self.manifest.shared_at_launch:
            raise InputError(
                f"{self.name} does not fix the size of its dynamic shared memory; give it as shared=BYTES."
            )
        dynamic = least if shared is None else shared
        if not isinstance(dynamic, numbers.Integral) or not least <= dynamic <= most:
            raise InputError(
                f"{self.name} takes {least} to {most} dynamic shared bytes on {self.target}, not {dynamic!r}."
            )
        return int(dynamic)

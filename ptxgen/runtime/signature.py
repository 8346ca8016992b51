"""What a kernel's text and manifest say about launching it, and the checks that follow from that."""

import contextlib
import math
import numbers
from typing import NamedTuple

import numpy as np

from ptxgen.errors import InputError
from ptxgen.formats.elements import as_dtype
from ptxgen.ir import nodes
from ptxgen.ir.program import Argument, Program
from ptxgen.isa.targets import MAX_CLUSTER, Dim3, Dims, Target, as_dim3
from ptxgen.isa.types import Type, b32, b64, bf16, f16, f32, f64, integer_range, raw


class Shape(NamedTuple):
    grid: Dim3
    block: Dim3
    cluster: Dim3
    shared: int
    """Dynamic, in bytes."""


class Signature:
    def __init__(self, program: Program, entry: nodes.Function, target: Target) -> None:
        manifest = program.manifest
        self.name = entry.name
        self.params = entry.params
        self.typed = manifest is not None
        """Whether pointers can be told from 64-bit scalars."""
        self.arguments = manifest.arguments if manifest else tuple(Argument(p.name, p.type) for p in entry.params)
        self._target = target
        self._tuning = dict(entry.tuning)
        self._dynamic_shared = manifest.dynamic_shared if manifest else 0
        _, self._static_shared = nodes.lay_out(program.shared_variables(entry))

    def check_count(self, count: int) -> None:
        if count != len(self.arguments):
            names = ", ".join(argument.name for argument in self.arguments)
            raise InputError(f"{self.name} takes {len(self.arguments)} arguments ({names}); it was given {count}.")

    def shape(self, grid: Dims, block: Dims | None, shared: int | None) -> Shape:
        blocks = as_dim3("grid", grid, 0, self._target.max_grid)
        cluster = as_dim3("cluster", self._tuning.get("reqnctapercluster") or 1, 1, (MAX_CLUSTER,) * 3)
        if math.prod(cluster) > MAX_CLUSTER:
            raise InputError(f"{self.name} has clusters of {cluster}; the limit is {MAX_CLUSTER} blocks.")
        if any(count % each for count, each in zip(blocks, cluster, strict=True)):
            raise InputError(f"{self.name} runs in clusters of {cluster}; round its grid of {blocks} up to whole ones.")
        return Shape(blocks, self._block(block), cluster, self._shared(shared))

    def _block(self, block: Dims | None) -> Dim3:
        required = self._tuning.get("reqntid")
        if block is None and required is None:
            raise InputError(f"{self.name} does not fix its block size; give one, such as block=128.")
        threads = as_dim3("block", required or () if block is None else block, 1, self._target.max_block)
        if required and threads != as_dim3("block", required, 1, self._target.max_block):
            raise InputError(f"{self.name} must be launched with a block of {required}, not {threads}.")
        limit = min(self._target.max_threads, math.prod(self._tuning.get("maxntid") or [self._target.max_threads]))
        if math.prod(threads) > limit:
            raise InputError(f"A block of {threads} has {math.prod(threads)} threads; {self.name} allows {limit}.")
        return threads

    def _shared(self, shared: int | None) -> int:
        dynamic = self._dynamic_shared if shared is None else shared
        least, most = self._dynamic_shared, self._target.max_shared - self._static_shared
        if not isinstance(dynamic, numbers.Integral) or not least <= dynamic <= most:
            raise InputError(
                f"{self.name} takes {least} to {most} dynamic shared bytes on {self._target}, not {dynamic!r}."
            )
        return int(dynamic)


def pack_scalar(value: object, type_: Type, what: str) -> bytes:
    # Compilers declare a float parameter as plain bits.
    if type_ in (b32, b64) and not isinstance(value, numbers.Integral):
        type_ = f32 if type_ is b32 else f64
    if type_ in (f16, bf16, f32, f64):
        if not isinstance(value, numbers.Real):
            raise InputError(f"{what} must be a number ({type_}), not {value!r}.")
        with np.errstate(over="ignore"), contextlib.suppress(OverflowError):
            rounded = np.array(float(value)).astype(as_dtype(str(type_)))
            if math.isinf(value) or not np.isinf(rounded):
                return rounded.tobytes()
        raise InputError(f"{what} is too large for {type_}: {value!r}.")
    if not isinstance(value, numbers.Integral):
        raise InputError(f"{what} must be a whole number ({type_}), not {value!r}.")
    allowed = integer_range(raw(type_) if type_.kind == "float" else type_)  # A packed pair is given as its bits.
    if int(value) not in allowed:
        raise InputError(f"{what} is {type_}, which holds {allowed[0]} to {allowed[-1]}, not {value}.")
    return (int(value) % (1 << type_.bits)).to_bytes(-(-type_.bits // 8), "little")

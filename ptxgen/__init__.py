"""Write NVIDIA PTX from Python, and run it on a GPU or on a CPU simulator.

The public names are those in `__all__`, here and in each module that the manual's API page lists.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.function import func
from ptxgen.builder.kernel import Kernel, kernel
from ptxgen.builder.pointers import Ptr, PtrVar, Struct, TensorMap
from ptxgen.builder.values import Reg, Var
from ptxgen.ir.program import Program
from ptxgen.isa.targets import TARGETS, Target
from ptxgen.isa.types import (
    b8,
    b16,
    b32,
    b64,
    b128,
    bf16,
    bf16x2,
    e2m1,
    e2m1p4x4,
    e2m1x2,
    e2m1x4,
    e2m1x8,
    e2m3,
    e2m3x2,
    e2m3x4,
    e3m2,
    e3m2x2,
    e3m2x4,
    e4m3,
    e4m3x2,
    e4m3x4,
    e5m2,
    e5m2x2,
    e5m2x4,
    f16,
    f16x2,
    f32,
    f32x2,
    f64,
    pred,
    s2f6x2,
    s8,
    s8x4,
    s16,
    s16x2,
    s32,
    s64,
    tf32,
    u8,
    u8x4,
    u16,
    u16x2,
    u32,
    u64,
    ue5m3x2,
    ue8m0,
    ue8m0x2,
    ue8m0x4,
)

if TYPE_CHECKING:
    from ptxgen.runtime.array import Array
    from ptxgen.runtime.device import Device
    from ptxgen.runtime.function import Function
    from ptxgen.runtime.module import Module
    from ptxgen.runtime.select import get_device
    from ptxgen.runtime.simulator import Simulator
    from ptxgen.runtime.streams import Event, Graph, Stream
    from ptxgen.sim.tracer import Trace

__version__ = "0.1.0"

__all__ = [
    "TARGETS",
    "Array",
    "Builder",
    "Device",
    "Event",
    "Function",
    "Graph",
    "Kernel",
    "Module",
    "Program",
    "Ptr",
    "PtrVar",
    "Reg",
    "Simulator",
    "Stream",
    "Struct",
    "Target",
    "TensorMap",
    "Trace",
    "Var",
    "b8",
    "b16",
    "b32",
    "b64",
    "b128",
    "bf16",
    "bf16x2",
    "e2m1",
    "e2m1p4x4",
    "e2m1x2",
    "e2m1x4",
    "e2m1x8",
    "e2m3",
    "e2m3x2",
    "e2m3x4",
    "e3m2",
    "e3m2x2",
    "e3m2x4",
    "e4m3",
    "e4m3x2",
    "e4m3x4",
    "e5m2",
    "e5m2x2",
    "e5m2x4",
    "f16",
    "f16x2",
    "f32",
    "f32x2",
    "f64",
    "func",
    "get_device",
    "kernel",
    "pred",
    "s2f6x2",
    "s8",
    "s8x4",
    "s16",
    "s16x2",
    "s32",
    "s64",
    "tf32",
    "u8",
    "u8x4",
    "u16",
    "u16x2",
    "u32",
    "u64",
    "ue5m3x2",
    "ue8m0",
    "ue8m0x2",
    "ue8m0x4",
]

# These need NumPy, which writing a kernel does not.
_RUNTIME = {
    "Array": "runtime.array",
    "Device": "runtime.device",
    "Event": "runtime.streams",
    "Function": "runtime.function",
    "Graph": "runtime.streams",
    "Module": "runtime.module",
    "Simulator": "runtime.simulator",
    "Stream": "runtime.streams",
    "Trace": "sim.tracer",
    "get_device": "runtime.select",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _RUNTIME:
            return getattr(importlib.import_module(f"ptxgen.{_RUNTIME[name]}"), name)
        if name in ("checkpoints", "formats", "kernels", "layout", "models", "nn", "ops", "tiles", "tuning"):
            return importlib.import_module(f"ptxgen.{name}")
        raise AttributeError(f"module 'ptxgen' has no attribute {name!r}")

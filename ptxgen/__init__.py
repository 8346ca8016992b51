"""Write NVIDIA PTX from Python, and run it on a GPU or on a CPU simulator.

The names in `__all__` here, in `ops`, in `kernels` and in `errors` are public. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import Kernel, kernel
from ptxgen.builder.pointers import Ptr, PtrVar
from ptxgen.builder.values import Reg, Var
from ptxgen.ir.program import Program
from ptxgen.isa.targets import TARGETS, Target
from ptxgen.isa.types import (
    b8,
    b16,
    b32,
    b64,
    bf16,
    bf16x2,
    f16,
    f16x2,
    f32,
    f64,
    pred,
    s8,
    s16,
    s32,
    s64,
    u8,
    u16,
    u32,
    u64,
)

if TYPE_CHECKING:
    from ptxgen.runtime.device import Array, Device, Function
    from ptxgen.runtime.select import get_device
    from ptxgen.runtime.simulator import Simulator

__all__ = [
    "TARGETS",
    "Array",
    "Builder",
    "Device",
    "Function",
    "Kernel",
    "Program",
    "Ptr",
    "PtrVar",
    "Reg",
    "Simulator",
    "Target",
    "Var",
    "b8",
    "b16",
    "b32",
    "b64",
    "bf16",
    "bf16x2",
    "f16",
    "f16x2",
    "f32",
    "f64",
    "get_device",
    "kernel",
    "pred",
    "s8",
    "s16",
    "s32",
    "s64",
    "u8",
    "u16",
    "u32",
    "u64",
]

# These need NumPy, which writing a kernel does not.
_RUNTIME = {
    "Array": "device",
    "Device": "device",
    "Function": "device",
    "Simulator": "simulator",
    "get_device": "select",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _RUNTIME:
            return getattr(importlib.import_module(f"ptxgen.runtime.{_RUNTIME[name]}"), name)
        if name in ("ops", "kernels"):
            return importlib.import_module(f"ptxgen.{name}")
        raise AttributeError(f"module 'ptxgen' has no attribute {name!r}")

"""Compiling a Triton kernel with no GPU, and launching what comes out."""

import math

import numpy as np
import triton
from support.launching import Empty, launch
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ptxgen import Program
from ptxgen.formats.dtypes import as_dtype

_NAMES = {"bfloat16": "bf16", "float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}


def _type_of(value):
    if isinstance(value, int):
        return "i32"
    dtype = as_dtype(value.dtype)
    return "*" + _NAMES.get(dtype.name, f"{dtype.kind.replace('f', 'fp')}{8 * dtype.itemsize}")


def run_triton(device, function, *arguments, grid=(1,), warps=4, stages=3, **constants):
    """Gives the first argument's contents afterwards, and the program."""
    signature = dict(zip(function.arg_names, map(_type_of, arguments), strict=False))
    aligned = [i for i, value in enumerate(arguments) if not isinstance(value, int) or value % 16 == 0]
    hints = {(position,): [["tt.divisibility", 16]] for position in aligned}
    compiled = triton.compile(
        ASTSource(function, signature | dict.fromkeys(constants, "constexpr"), constants, hints),
        target=GPUTarget("cuda", device.target.sm, 32),
        options={"num_warps": warps, "num_stages": stages},
    )
    program, facts = Program(compiled.asm["ptx"], f"{function.__name__}.ptx"), compiled.metadata
    scratch = Empty(facts.global_scratch_size * math.prod(grid), np.uint8)
    return launch(device, device.load(program), *arguments, scratch, 0, grid=grid, shared=facts.shared), program

"""Small kernels, and arrays of other libraries, for the tests of the runtime."""

import os
import subprocess
import sys

from support.paths import ROOT

from ptxgen import Ptr, Reg, f32, kernel, u32


@kernel(block=32)
def add(k, out: Ptr[f32], x: Ptr[f32], value: Reg[f32], count: Reg[u32]):
    i = k.ctaid.x * 32 + k.tid.x
    k.ret(when=i >= count)
    k.st(out + i, k.ld(x + i) + value)


def load(device, chosen=add, **options):
    return device.load(chosen.build(device.target), **options)


class ByDlpack:
    """An array that speaks nothing but DLPack."""

    def __init__(self, array):
        self.array, self.asked = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        self.asked.append(options["stream"])
        return self.array.__dlpack__(**options)


class ByInterface:
    """An array that speaks nothing but __cuda_array_interface__. It gives up its memory when it is dropped."""

    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


def with_the_stand_in(libcuda, code, **variables):
    """Runs Python in a process whose driver is the stand-in, which is `driver` there."""
    start = f"import numpy as np, ptxgen, stand_in\ndriver = stand_in.StandIn({str(libcuda)!r})\n"
    paths = {"LD_LIBRARY_PATH": str(libcuda.parent), "PYTHONPATH": f"{ROOT}/tests:{ROOT}/tools"}
    environment = {**os.environ, **paths, "PTXGEN_DEVICE": "", **variables}
    return subprocess.run([sys.executable, "-c", start + code], env=environment, capture_output=True, text=True)

"""Builds the stand-in libcuda, and gives it ptxas as its JIT and the simulator as its GPU."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np
from support.native import gxx
from support.paths import ROOT

from ptxgen import Program, Simulator
from ptxgen.errors import KernelFault
from ptxgen.toolchain.ptxas import Rejected, assemble

INVALID_PTX, UNSUPPORTED_PTX_VERSION, ILLEGAL_ADDRESS = 218, 222, 700

Compile = CFUNCTYPE(c_int, c_char_p, c_void_p, c_size_t)
Run = CFUNCTYPE(c_int, c_char_p, c_char_p, POINTER(c_uint), c_uint, POINTER(c_void_p))


class State(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in "gpus sm version shared_limit sticky live_allocations live_modules".split()),
        ("compile", Compile),
        ("run", Run),
    )


def build(folder):
    path = folder / "libcuda.so.1"
    gxx("-x", "c", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-Bsymbolic", ROOT / "driver/stand_in.c", "-o", path)
    return path


class StandIn:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.library.stand_in_resolve.argtypes = c_uint64, POINTER(c_size_t)
        self.library.stand_in_resolve.restype = POINTER(ctypes.c_uint8)
        self.state = State.in_dll(self.library, "stand_in")
        self.state.compile, self.state.run = Compile(self._compile), Run(self._run)
        self.launches = []

    def _compile(self, ptx, log, size):
        program = Program(ptx.decode())
        if program.module.version > (9, 0) and self.state.version < 13010:
            return UNSUPPORTED_PTX_VERSION
        try:
            status, text = 0, str(assemble(program).usage)
        except Rejected as error:
            status, text = INVALID_PTX, str(error)
        ctypes.memmove(log, text.encode(), min(len(text), size - 1))
        return status

    def _run(self, ptx, entry, dims, shared, params):
        program = Program(ptx.decode())
        sim, arguments, mirrors = Simulator(program.target), [], []
        for position, param in enumerate(program.entry(entry.decode()).params):
            value, left = ctypes.string_at(params[position], param.nbytes), c_size_t()
            if host := self.library.stand_in_resolve(int.from_bytes(value, "little"), left):
                memory = np.ctypeslib.as_array(host, (left.value,))
                mirrors.append((memory, value := sim.array(memory)))
            arguments.append(value)
        try:
            sim.load(program, entry.decode()).launch(*arguments, grid=dims[:3], block=dims[3:6], shared=shared)
        except KernelFault:
            return ILLEGAL_ADDRESS
        for memory, array in mirrors:
            memory[:] = array.numpy()
        self.launches.append(entry.decode())
        return 0

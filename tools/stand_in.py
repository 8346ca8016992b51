"""Builds the stand-in libcuda, and gives it ptxas as its JIT and the simulator as its GPUs."""

import ctypes
import gc
import math
import subprocess
import traceback
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from cuda.pathfinder import find_nvidia_header_directory

from ptxgen import Program, Target
from ptxgen.errors import KernelFault
from ptxgen.ir import nodes
from ptxgen.isa.targets import as_dim3, target_for_gpu
from ptxgen.sim import launch, tensor_map
from ptxgen.sim.code import Code
from ptxgen.sim.image import Statics
from ptxgen.sim.spaces import ALLOCATION_BITS, Heap
from ptxgen.toolchain.ptxas import Assembly, Rejected, assemble

SOURCE = Path(__file__).resolve().parents[1] / "driver/stand_in/libcuda.cpp"
INVALID_IMAGE, NO_BINARY, INVALID_PTX, UNSUPPORTED_PTX_VERSION, ILLEGAL_ADDRESS, UNKNOWN = 200, 209, 218, 222, 700, 999


def build(folder: Path, *, as_the_driver: bool = False) -> Path:
    """With `as_the_driver`, once it is loaded it is what any library gets for the name libcuda.so.1."""
    options = ["-std=c++17", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    options += ["-Wl,-soname,libcuda.so.1"] * as_the_driver
    headers, path = find_nvidia_header_directory("cudart"), folder / "libcuda.so.1"
    subprocess.run(["g++", *options, "-fno-gnu-unique", "-isystem", headers, SOURCE, "-o", path], check=True)
    return path


def _ints(names: str) -> list[tuple[str, Any]]:
    return [(name, c_int) for name in names.split()]


class KernelInfo(ctypes.Structure):
    _fields_ = (
        *_ints("registers static_shared local_bytes max_threads"),
        *(("block", c_int * 3), ("cluster", c_int * 3), ("params", c_int), ("sizes", c_int * 64)),
        ("name", ctypes.c_char * 256),
    )


class Grid(ctypes.Structure):
    _fields_ = (*((name, c_uint * 3) for name in ("grid", "block", "cluster")), *_ints("shared dependent"))


_HOOKS = {
    "compile": CFUNCTYPE(c_int, c_void_p, c_int, c_uint64, c_void_p, c_size_t),
    "describe": CFUNCTYPE(c_int, c_uint64, c_int, POINTER(KernelInfo)),
    "run": CFUNCTYPE(c_int, c_uint64, c_int, POINTER(Grid), c_void_p),
    "map": CFUNCTYPE(None, c_uint64, c_void_p, c_size_t),
    "encode": CFUNCTYPE(
        None, c_void_p, c_int, c_uint, c_void_p, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint)] * 2, c_int, c_int
    ),
}


class State(ctypes.Structure):
    _fields_ = (
        *(("gpus", c_int), ("sm", c_int * 4)),
        *_ints("version idle sticky calls failing_call failure live"),
        *(("free_bytes", c_size_t), ("failed", c_char_p)),
        *_HOOKS.items(),
    )


class Launch(NamedTuple):
    name: str
    cluster: tuple[int, ...]
    dependent: bool


class _Module(NamedTuple):
    program: Program
    assembly: Assembly
    statics: Statics
    code: dict[int, Code]
    gpu: Target


@lru_cache(maxsize=256)
def _assembled(ptx: str, target: Target) -> tuple[Program, Assembly]:
    return (program := Program(ptx)), assemble(program, target)


class StandIn:
    """It cannot read SASS, so it loads only the cubins that are in `sources`, with the PTX of each."""

    def __init__(self, path: Path | str) -> None:
        _LOADED.append(self)
        self.library = ctypes.CDLL(str(path))
        self.state = State.in_dll(self.library, "stand_in")
        self.launches: list[Launch] = []
        self.sources: dict[bytes, Program] = {}
        self.crashes: list[str] = []
        self._heap = Heap()
        self._modules: dict[int, _Module] = {}
        for name, prototype in _HOOKS.items():
            setattr(self.state, name, prototype(self._guarded(getattr(self, f"_{name}"))))

    def _guarded(self, hook: Callable[..., int | None]) -> Callable[..., int | None]:
        """A finaliser must not call into the library while that is calling out."""

        def run(*arguments: Any) -> int | None:
            collecting = gc.isenabled()
            gc.disable()
            try:
                return hook(*arguments)
            except Exception:
                self.crashes.append(traceback.format_exc())
                return UNKNOWN
            finally:
                if collecting:
                    gc.enable()

        return run

    def _compile(self, image: int, sm: int, handle: int, log: int, size: int) -> int:
        gpu, head, version = target_for_gpu(sm), ctypes.string_at(image), self.state.version
        assert gpu
        if head.startswith(b"\x7fELF"):
            known = [program for cubin, program in self.sources.items() if _starts_with(image, cubin)]
            if not known or not known[0].target.runs_on(gpu):
                return NO_BINARY if known else INVALID_IMAGE
            head = known[0].ptx.encode()
        elif Program(head.decode()).module.version.cuda > (version // 1000, version % 1000 // 10):
            return UNSUPPORTED_PTX_VERSION
        try:
            program, assembly = _assembled(head.decode(), gpu)
            status, text = 0, assembly.log
            self._modules[handle] = _Module(program, assembly, Statics(self._heap), {}, gpu)
        except Rejected as error:
            status, text = INVALID_PTX, str(error)
        ctypes.memmove(log, text.encode(), min(len(text), size - 1))
        return status

    def _describe(self, handle: int, index: int, info: Any) -> int:
        program, assembly, *_ = self._modules[handle]
        for entry in list(program.module.entries.values())[index : index + 1]:
            usage, tuning = assembly.usage[entry.name], dict(entry.tuning)
            warps = (16 << 10) // (math.ceil(usage.registers / 8) * 256) * 4
            threads = min(32 * warps, math.prod(tuning.get("reqntid") or tuning.get("maxntid") or [1024]))
            required = (
                as_dim3(name, tuning[name], 1, (1024,) * 3) if name in tuning else (0, 0, 0)
                for name in ("reqntid", "reqnctapercluster")
            )
            figures = usage.registers, nodes.lay_out(program.shared_variables(entry))[1], usage.local_bytes, threads
            sizes = tuple(param.nbytes for param in entry.params)
            info[0] = KernelInfo(*figures, *required, len(sizes), sizes, entry.name.encode())
            return 1
        return 0

    def _run(self, handle: int, index: int, grid: Any, packed: int) -> int:
        (program, _, statics, decoded, gpu), shape, arguments = self._modules[handle], grid[0], []
        entry = list(program.module.entries.values())[index]
        for param in entry.params:
            arguments.append(ctypes.string_at(packed, param.nbytes))
            packed += param.nbytes
        code = decoded.get(index) or decoded.setdefault(index, Code(program, entry, statics))
        self.launches.append(Launch(entry.name, tuple(shape.cluster), bool(shape.dependent)))
        dims: Any = map(tuple, (shape.grid, shape.block, shape.cluster))
        try:
            planned = launch.plan(code, next(dims), next(dims), next(dims), shape.shared, arguments, [], gpu)
            launch.run(code, planned, launch.DEFAULT_MAX_STEPS, sanitize=False)
        except KernelFault:
            return ILLEGAL_ADDRESS
        return 0

    def _map(self, address: int, host: int | None, size: int) -> None:
        if host:
            self._heap.adopt(host, size, window=address >> ALLOCATION_BITS)
        else:
            self._heap.free(address)

    def _encode(self, into: int, element: int, rank: int, address: int, *rest: Any) -> None:
        dims, strides, box, steps, swizzle, fill = rest
        shape = dims[:rank], strides[: rank - 1], box[:rank], steps[:rank]
        ctypes.memmove(into, tensor_map.encode(address, element, *shape, swizzle, fill), tensor_map.SIZE)


_LOADED: list[StandIn] = []
"""A library is never unloaded, so its hooks must stay too."""


def _starts_with(image: int, cubin: bytes) -> bool:
    """A piece at a time, so as not to read far past the end of a shorter one."""
    return all(ctypes.string_at(image + n, len(cubin[n : n + 8])) == cubin[n : n + 8] for n in range(0, len(cubin), 8))

"""Time a launch's cost on the host, beside NVIDIA's Python packages, on a driver that runs nothing."""

import gc
import tempfile
import timeit
import tracemalloc
from collections.abc import Callable
from ctypes import addressof, c_float, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import stand_in

from ptxgen import Builder, Ptr, Reg, f32, get_device, kernel, u32

LAUNCHES = 100_000


@kernel(block=128)
def six(k: Builder, out: Ptr[f32], x: Ptr[f32], y: Ptr[f32], z: Ptr[f32], a: Reg[f32], n: Reg[u32]) -> None:
    i = k.ctaid.x * 128 + k.tid.x
    with k.if_(i < n):
        k.st(out + i, k.fma(a, k.ld(x + i), k.ld(y + i)) + k.ld(z + i))


def nvidias(ptx: str) -> dict[str, Callable[[], object]]:
    from cuda import core
    from cuda.bindings import driver

    device = core.Device(0)
    device.set_current()
    stream, config = device.create_stream(), core.LaunchConfig(grid=8, block=128)
    theirs = core.ObjectCode.from_ptx(ptx.encode()).get_kernel("six")
    out, x, y, z = buffers = [device.allocate(4096, stream=stream) for _ in range(4)]
    a, n = np.float32(0.5), np.uint32(1024)
    values = (c_uint64 * 6)(*(int(buffer.handle) for buffer in buffers), int(a.view("u4")), int(n))
    pointers = (c_void_p * 6)(*range(addressof(values), addressof(values) + 48, 8))
    function, handle, packed = driver.CUfunction(int(theirs.handle)), stream.handle, addressof(pointers)
    launch_kernel, launch = driver.cuLaunchKernel, core.launch

    def raw(_kept: object = (values, pointers)) -> object:
        return launch_kernel(function, 8, 1, 1, 128, 1, 1, 0, handle, packed, 0)

    numbers, types = (*values[:4], 0.5, 1024), (*[c_void_p] * 4, c_float, c_uint32)
    assert raw() == (0,)
    return {
        "cuda.bindings": lambda: launch_kernel(function, 8, 1, 1, 128, 1, 1, 0, handle, (numbers, types), 0),
        "cuda.bindings, packed beforehand": raw,
        "cuda.core, unchecked": lambda: launch(stream, config, theirs, out, x, y, z, a, n),
    }


def growth(work: Callable[[], object]) -> int:
    work()
    tracemalloc.start()
    for _ in range(LAUNCHES):
        work()
    gc.collect()
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return grown


def main(folder: Path) -> None:
    driver = stand_in.StandIn(stand_in.build(folder, as_the_driver=True))
    driver.state.idle = 1
    device = get_device("cuda")
    program = six.build(device.target)
    function, (out, x, y, z) = device.load(program), (device.empty(1024, "f32") for _ in range(4))
    prepared = function.prepare(out, x, y, z, 0.5, 1024, grid=8)
    ours = {
        "ptxgen, prepared": lambda: prepared(),
        "ptxgen, checked": lambda: function.launch(out, x, y, z, 0.5, 1024, grid=8),
    }
    cases = nvidias(program.ptx) | ours
    rounds = [[timeit.timeit(work, number=5000) / 5000 for work in cases.values()] for _ in range(30)]
    for name, seconds in zip(cases, np.min(rounds, axis=0), strict=True):
        print(f"{name:<34}{seconds * 1e6:6.2f} µs")
    for name, work in ours.items():
        live = driver.state.live
        print(f"{name}, {LAUNCHES:,} times: {growth(work)} bytes and {driver.state.live - live} handles more")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))

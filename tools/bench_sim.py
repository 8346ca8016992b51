"""Time the simulator beside NumPy, on this CPU. These are not the times of a GPU."""

import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ptxgen import Builder, Ptr, Reg, Simulator, f32, kernel, ops, u32
from ptxgen.ir.parser import parse
from ptxgen.kernels import gemm_nvfp4

LANES = 1 << 24
M, N, K = 2048, 2048, 1024


def best(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


@kernel(block=256)
def axpy(k: Builder, out: Ptr[f32], x: Ptr[f32], y: Ptr[f32], a: Reg[f32], n: Reg[u32]) -> None:
    i = k.ctaid.x * k.ntid.x + k.tid.x
    with k.if_(i < n):
        k.st(out + i, k.fma(a, k.ld(x + i), k.ld(y + i)))


def elementwise(lanes: int, **options: Any) -> tuple[Callable[[], None], Simulator]:
    sim, x = Simulator(**options), np.random.default_rng(0).random(lanes, np.float32)
    function, arrays = sim.load(axpy.build(sim.target)), [sim.zeros(lanes, "f32"), sim.array(x), sim.array(x[::-1])]
    return lambda: function.launch(*arrays, 0.3, lanes, grid=lanes // 256), sim


def working_bytes(launch: Callable[[], None]) -> int:
    tracemalloc.start()
    launch()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def dequantised(data: NDArray[Any], scales: NDArray[Any], scale: NDArray[Any]) -> NDArray[Any]:
    codes, values = np.arange(256), np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    pairs = np.stack([values[codes & 15], values[codes >> 4]], axis=1).take(data, axis=0)
    return (pairs.reshape(*scales.shape, 16) * (scales.astype(np.float32) * scale)[..., None]).reshape(len(data), -1)


def gemm() -> tuple[float, float, float, float]:
    """Return the seconds of NumPy, of the simulator, of that with the sanitiser, and of that with fast sums."""
    rng = np.random.default_rng(0)
    a, b = (ops.quantize(rng.standard_normal((rows, K), np.float32), "nvfp4", device="sim") for rows in (M, N))
    left, right = ((q.data, q.scales, q.global_scale) for q in (a, b))
    expected = dequantised(*left) @ dequantised(*right).T

    def simulated(**options: Any) -> float:
        sim = Simulator(**options)
        program = gemm_nvfp4.build(sim.target, out_dtype="f32", pipeline="cp_async")
        function, out = sim.load(program), sim.empty((M, N), "f32")
        arrays = [sim.array(x) for q in (a, b) for x in (q.data, q.stored_scales.view("u1"), q.global_scale)]
        seconds = best(lambda: function.launch(out, *arrays, M, N, K, 1, 1.0), 2)
        np.testing.assert_allclose(out.numpy(), expected, atol=1e-3)
        return seconds

    numpy = best(lambda: dequantised(*left) @ dequantised(*right).T, 5)
    return numpy, simulated(), simulated(sanitize=True), simulated(sums="fast")


def main() -> None:
    launch, sim = elementwise(256, profile=True)
    launch()
    instructions = sum(counts.threads for counts in sim.last_profile.values()) // 256
    x, y, out = np.ones((3, LANES), np.float32)
    add = instructions * best(lambda: np.add(x, y, out=out), 5)
    *product, fast = gemm()
    rows = {
        f"axpy, {instructions} instructions on 2^24 lanes": (
            add,
            *(best(elementwise(LANES, sanitize=sanitize)[0]) for sanitize in (False, True)),
        ),
        f"NVFP4 GEMM, {M}x{N}x{K}": tuple(product),
    }
    print("| Kernel | NumPy, s | Simulator, s | Ratio | Sanitised, s | Ratio to the simulator |\n" + "|---" * 6 + "|")
    for name, (numpy, plain, checked) in rows.items():
        print(f"| {name} | {numpy:.3f} | {plain:.2f} | {plain / numpy:.1f} | {checked:.2f} | {checked / plain:.1f} |")
    print(f"\nWith fast sums the GEMM takes {fast:.2f} s; the exact sums take {product[1] / fast:.1f} times that.")
    print("\n| axpy's lanes | Seconds | Working memory, MiB |\n|---|---|---|")
    for lanes in (LANES // 8, LANES // 8 * 10):
        launch, _ = elementwise(lanes)
        print(f"| {lanes:,} | {best(launch):.2f} | {working_bytes(launch) / 2**20:.1f} |")
    print("\n| Lines of PTX | Seconds to parse |\n|---|---|")
    head, mark, entry = gemm_nvfp4.build("sm_120a").ptx.partition(".visible")
    for copies in (5, 50):
        text = head + (mark + entry) * copies
        print(f"| {len(text.splitlines()):,} | {best(partial(parse, text)):.2f} |")


if __name__ == "__main__":
    main()

"""Time an eager operation's cost on the host, on a driver that runs nothing, beside torch's own on tiny CPU tensors.

Neither side includes a real driver's launch, which both would pay on a GPU. A CPU build of torch has no CUDA tensors,
so ours are CPU tensors that answer as those do.
"""

import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import stand_in
import torch
from torch.nn import functional

from ptxgen import get_device, ops
from ptxgen.ops import homes

CALLS, ROUNDS = 1000, 30


def _pose_as_cuda(device: Any) -> None:
    """Make every CPU tensor answer as one on GPU 0 would, through builtins that are as quick as torch's own."""
    tensor, homes_, natives = cast(Any, (torch.Tensor, homes, torch._C))
    tensor.is_cuda, tensor.is_cpu, tensor.get_device = True, False, staticmethod(int)
    natives._cuda_getCurrentRawStream, homes_._torch_device = int, lambda _: torch.device("cpu")
    device._backend.fill = lambda *_: None  # The driver knows nothing of their memory. No timed call fills any.


def _microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, timer=time.thread_time, number=CALLS, repeat=ROUNDS)) / CALLS * 1e6


def _ours(empty: Callable[..., Any]) -> list[Callable[[], object]]:
    x, w, weight = (empty(shape, "bfloat16") for shape in [(16, 256), (256, 256), (256,)])
    q = ops.quantize(w, "nvfp4")
    return [
        lambda: ops.matmul(x, w),
        lambda: ops.matmul(x, q),
        lambda: ops.rmsnorm(x, weight),
        lambda: ops.per_token_cast(x),
    ]


def main(folder: Path) -> None:
    driver = stand_in.StandIn(stand_in.build(folder, as_the_driver=True))
    driver.state.idle, driver.state.sm[0] = 1, 90
    device, tiny = get_device("cuda"), torch.ones(1, 8)
    row = tiny[0]
    theirs = {
        "matmul, bf16": lambda: functional.linear(tiny, tiny),
        "matmul, NVFP4 weights": lambda: functional.linear(tiny, tiny),
        "rmsnorm": lambda: functional.rms_norm(tiny, (8,), row),
        "per_token_cast": lambda: tiny.to(torch.float8_e4m3fn),
    }
    peers = list(map(_microseconds, theirs.values()))
    _pose_as_cuda(device)
    tensors = _ours(lambda shape, dtype: torch.empty(shape, dtype=getattr(torch, dtype)))
    arrays = _ours(device.empty)
    print("| Operation | On tensors | On `Array`s | torch's own |\n|---|---|---|---|")
    for name, on_tensors, on_arrays, peer in zip(theirs, tensors, arrays, peers, strict=True):
        print(f"| {name} | {_microseconds(on_tensors):.1f} | {_microseconds(on_arrays):.1f} | {peer:.1f} |", flush=True)
    x, unreplayed = device.empty((16, 256), "bf16"), cast(Any, ops.matmul).__wrapped__
    print(
        f"In microseconds of one thread. A matmul that is not replayed: {_microseconds(lambda: unreplayed(x, x)):.0f}."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))

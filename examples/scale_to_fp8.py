"""A first kernel: scale f32 values and round them to fp8."""

from typing import Literal

import ml_dtypes
import numpy as np

from ptxgen import Builder, Ptr, Reg, b16, f32, get_device, kernel, u32


@kernel(block=256, grid="cdiv(pairs, 256)")
def scale_to_fp8(
    k: Builder,
    out: Ptr[b16],
    x: Ptr[f32],
    scale: Reg[f32],
    pairs: Reg[u32],
    *,
    to: Literal["e4m3x2", "e5m2x2"] = "e4m3x2",
) -> None:
    """Scale x and round it to fp8, two values per thread."""
    i = k.ctaid.x * k.ntid.x + k.tid.x
    with k.if_(i < pairs):
        low, high = k.ld(x + 2 * i, vec=2)
        k.st(out + i, k.cvt(to, high * scale, low * scale).view(b16))


if __name__ == "__main__":
    device = get_device()
    x = device.array(np.array([1, 2.2, -3, 1000], np.float32))
    out = device.empty(4, ml_dtypes.float8_e4m3fn)
    device.load(scale_to_fp8.build(device.target)).launch(out, x, 0.5, 2)
    print(out.numpy())  # [0.5 1.125 -1.5 448]

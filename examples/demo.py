"""The whole path: write and assemble kernels, and run a linear layer on a seeded or a real matrix.

The layer runs through the H100's kernels and the RTX 5090's, on the GPU if it is of that kind or else on the simulator.
"""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import ptxgen
from ptxgen import Device, Simulator, checkpoints, ops, tuning
from ptxgen.errors import InputError, PtxgenError
from ptxgen.kernels import absmax, dequantize_nvfp4, gemm_nvfp4, gemm_w4a16, quantize_nvfp4

TOKENS = 130
K_MULTIPLE = 16
FLOATS = "bfloat16", "float16", "float32"
PRODUCTS = {
    "sm_90a": [("bf16", "bf16"), ("e4m3,granularity=128", "fp8_block"), ("bf16", "nvfp4")],
    "sm_120a": [("nvfp4", "nvfp4")],
}
"""For each target, the formats of the input and of the weights."""
BF16_ROUNDING = 2.0**-8


def preference(name: str) -> tuple[bool, bool, str]:
    return "gate_proj" not in name, "embed" in name, name


def real_weights(model: str) -> tuple[str, NDArray[Any]]:
    tensors = checkpoints.Checkpoint(model)
    for name in sorted(tensors, key=preference):
        w = tensors[name]
        if isinstance(w, np.ndarray) and w.ndim == 2 and w.shape[1] % K_MULTIPLE == 0 and w.dtype.name in FLOATS:
            return f"{name} of {model}", w
    raise InputError(f"{model} has no float matrix whose width is a multiple of {K_MULTIPLE}.")


def values_of(operand: Any) -> NDArray[Any]:
    return (ops.dequantize(operand) if isinstance(operand, ops.QuantizedTensor) else operand).numpy().astype(float)


def relative_error(actual: NDArray[Any], exact: NDArray[Any]) -> float:
    return float(np.linalg.norm(actual - exact) / np.linalg.norm(exact))


def time_of_torch(x: NDArray[Any], w: NDArray[Any]) -> str:
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    if not torch or not torch.cuda.is_available():
        return "install a CUDA build of torch to see its time"
    rows, weights = (torch.from_numpy(each.astype(np.float32)).cuda().bfloat16() for each in (x, w))
    return f"torch takes {tuning.measure(lambda: rows @ weights.T).median:.1f} µs in bf16"


def run_layer(device: Device, x: NDArray[Any], w: NDArray[Any], formats: tuple[str, str]) -> bool:
    """Print a row of the table, and return whether the kernel's own error is within the rounding of its result."""
    left, right = (
        device.array(values) if name == "bf16" else ops.quantize(device.array(values), name)
        for values, name in zip((x, w), formats, strict=True)
    )
    out = ops.matmul(left, right)
    own = relative_error(values_of(out), values_of(left) @ values_of(right).T)
    whole = relative_error(values_of(out), x.astype(float) @ w.astype(float).T)
    time = "simulated, so not timed"
    if not isinstance(device, Simulator):
        times = tuning.measure(lambda: ops.matmul(left, right, out=out), device=device)
        time = f"{times.median:.1f} µs; {time_of_torch(x, w)}"
    print(f"{device.target.name:<9}{' by '.join(formats):<35}{own:<9.1e}{whole:<9.1e}{time}", flush=True)
    return own < BF16_ROUNDING


def demo(model: str, folder: Path) -> bool:
    random = np.random.default_rng(0)
    name, w = real_weights(model) if model else ("seeded", random.normal(size=(384, 576)))
    x, w = (each.astype(ml_dtypes.bfloat16) for each in (random.normal(size=(TOKENS, w.shape[1])), w))
    device = ptxgen.get_device()

    folder.mkdir(parents=True, exist_ok=True)
    for kernel in (absmax, quantize_nvfp4, dequantize_nvfp4, gemm_nvfp4 if device.target.family == 120 else gemm_w4a16):
        path = folder / f"{kernel.name}.ptx"
        path.write_text(kernel.build(device.target).ptx)
        if subprocess.run([sys.executable, "-m", "ptxgen", "check", str(path)]).returncode:
            return False

    print(f"\nDevice:  {device}\nWeights: {name}, {w.shape[0]}x{w.shape[1]}; {TOKENS} seeded rows of input\n")
    print("Relative errors of the bf16 result, against float64 products: of the operands as they are stored, which is")
    print("the kernel's own error, and of the original ones, which adds that of quantising them.\n")
    print(f"{'Target':<9}{'Operands':<35}{'Own':<9}{'Whole':<9}Time")
    rows = [
        run_layer(device if device.target.name == target else Simulator(target), x, w, formats)
        for target, products in ({device.target.name: [("bf16", "nvfp4")]} | PRODUCTS).items()
        for formats in products
    ]
    return all(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="", help="a Hugging Face name or a folder of safetensors")
    parser.add_argument("--output", type=Path, default=Path("build/demo"), help="where the PTX goes")
    options = parser.parse_args()
    try:
        sys.exit(0 if demo(options.model, options.output) else 1)
    except PtxgenError as error:
        parser.exit(2, error.render() + "\n")

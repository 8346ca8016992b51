"""The whole path: write the NVFP4 kernels' PTX, assemble it, and run a linear layer on a seeded or a real matrix."""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import ptxgen
from ptxgen import checkpoints, ops
from ptxgen.errors import InputError, PtxgenError
from ptxgen.kernels import absmax, dequantize_nvfp4, gemm_nvfp4, gemm_w4a16, quantize_nvfp4

TOKENS = 130
K_MULTIPLE = 16
FLOATS = "bfloat16", "float16", "float32"


def preference(name: str) -> tuple[bool, bool, str]:
    return "gate_proj" not in name, "embed" in name, name


def real_weights(model: str) -> tuple[str, NDArray[Any]]:
    tensors = checkpoints.Checkpoint(model)
    for name in sorted(tensors, key=preference):
        w = tensors[name]
        if isinstance(w, np.ndarray) and w.ndim == 2 and w.shape[1] % K_MULTIPLE == 0 and w.dtype.name in FLOATS:
            return f"{name} of {model}", w
    raise InputError(f"{model} has no float matrix whose width is a multiple of {K_MULTIPLE}.")


def relative_error(actual: NDArray[Any], exact: NDArray[Any]) -> float:
    return float(np.linalg.norm(actual - exact) / np.linalg.norm(exact))


def demo(model: str, folder: Path) -> bool:
    random = np.random.default_rng(0)
    name, w = real_weights(model) if model else ("seeded", random.normal(size=(384, 576)).astype(ml_dtypes.bfloat16))
    x = random.normal(size=(TOKENS, w.shape[1])).astype(ml_dtypes.bfloat16)
    device = ptxgen.get_device()

    folder.mkdir(parents=True, exist_ok=True)
    for kernel in (absmax, quantize_nvfp4, dequantize_nvfp4, gemm_nvfp4 if device.target.family == 120 else gemm_w4a16):
        path = folder / f"{kernel.name}.ptx"
        path.write_text(kernel.build(device.target).ptx)
        if subprocess.run([sys.executable, "-m", "ptxgen", "check", str(path)]).returncode:
            return False

    qx, qw = ops.quantize(x, "nvfp4", device=device), ops.quantize(w, "nvfp4", device=device)
    y = ops.matmul(qx, qw, out_dtype="float32")
    kernel_error = relative_error(y, ops.dequantize(qx).astype(float) @ ops.dequantize(qw).astype(float).T)
    print(f"\nDevice:  {device}\nWeights: {name}, {w.shape[0]}x{w.shape[1]} {w.dtype}; {TOKENS} seeded rows of input")
    print("Relative error of the NVFP4 GEMM, against a float64 product")
    print(f"  of the dequantised operands: {kernel_error:.1e} (the kernel's own)")
    print(
        f"  of the original operands:    {relative_error(y, x.astype(float) @ w.astype(float).T):.1e} (4-bit rounding)"
    )
    return bool(kernel_error < w.shape[1] * np.finfo(np.float32).eps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="", help="a Hugging Face name or a folder of safetensors")
    parser.add_argument("--output", type=Path, default=Path("build/demo"), help="where the PTX goes")
    options = parser.parse_args()
    try:
        sys.exit(0 if demo(options.model, options.output) else 1)
    except PtxgenError as error:
        parser.exit(2, error.render() + "\n")

"""Compiling C and CUDA against NVIDIA's headers."""

import ctypes
import subprocess
import tempfile
from importlib.metadata import distribution
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

from ptxgen import Program
from ptxgen.toolchain.tools import run_tool

INCLUDE = f"-I{find_nvidia_header_directory('cudart')}"
STRICT = "-Wall -Wextra -Wshadow -Wconversion -Werror -pedantic -Wno-overlength-strings".split()
STRICT += ["-isystem", INCLUDE.removeprefix("-I")]
CUTLASS = f"-I{distribution('nvidia-cutlass').locate_file('cutlass_library/source/include')}"


def gxx(*arguments, source=None):
    done = subprocess.run(["g++", INCLUDE, *map(str, arguments)], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def host_library(driver, source, *options):
    """C that calls the stand-in. It is a library, since the stand-in's GPU is the simulator of this process."""
    libcuda = Path(driver.library._name)
    path = libcuda.with_name("host.so")
    gxx("-xc", "-std=c99", *STRICT, "-shared", "-fPIC", *options, "-", "-xnone", libcuda, "-o", path, source=source)
    return ctypes.CDLL(str(path))


def nvcc(path, *options):
    with tempfile.TemporaryDirectory() as folder:
        done = run_tool("nvcc", "-ptx", "-std=c++17", *options, str(path), "-o", "out.ptx", folder=folder)
        assert done.returncode == 0, (done.stdout + done.stderr)[:4000]
        return Program(Path(folder, "out.ptx").read_text(), f"{path.stem}.ptx")

"""Compiling C and CUDA against NVIDIA's headers."""

import subprocess

from cuda.pathfinder import find_nvidia_header_directory

from ptxgen import Program
from ptxgen.toolchain.tools import run_tool

INCLUDE = f"-I{find_nvidia_header_directory('cudart')}"


def gxx(*arguments, source=None):
    done = subprocess.run(["g++", INCLUDE, *map(str, arguments)], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def nvcc(source, folder, *options):
    (folder / "kernel.cu").write_text(source)
    done = run_tool("nvcc", "-ptx", *options, "kernel.cu", "-o", "kernel.ptx", folder=str(folder))
    assert done.returncode == 0, done.stdout + done.stderr
    return Program.read(folder / "kernel.ptx")

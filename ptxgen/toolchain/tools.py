"""Finding and running NVIDIA's command-line tools."""

import shutil
import subprocess
from functools import cache

from ptxgen.errors import ToolError


@cache
def find_tool(name: str) -> str | None:
    """Return a tool's path, or None. NVIDIA's wheels and toolkits come first, in cuda-pathfinder's order, then PATH."""
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError:
        return shutil.which(name)
    return find_nvidia_binary_utility(name) or shutil.which(name)


def run_tool(name: str, *arguments: str, folder: str) -> subprocess.CompletedProcess[str]:
    path = find_tool(name)
    if path is None:
        raise ToolError(f"{name} was not found. Install ptxgen's `cuda` extra, or put a CUDA toolkit on PATH.")
    try:
        return subprocess.run([path, *arguments], cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise ToolError(f"Cannot run {path}: {error.strerror}.") from None

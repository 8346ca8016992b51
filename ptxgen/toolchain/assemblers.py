"""The tools that assemble PTX ahead of time: ptxas and nvJitLink."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ptxgen.errors import ToolError, unknown
from ptxgen.ir.program import Program
from ptxgen.isa.targets import Target
from ptxgen.toolchain.ptxas import Assembly, Rejected, assemble, assembly_of
from ptxgen.toolchain.tools import run_tool


class Assembler(NamedTuple):
    name: str
    release: tuple[int, int]
    """The release of CUDA that the tool is from."""
    build: str
    """A text that tells this copy of the tool from any other, for the cache's key."""
    assemble: Callable[[Program, Target], Assembly]


def _ptxas() -> Assembler:
    said = run_tool("ptxas", "--version", folder=".").stdout
    if not (found := re.search(r"release (\d+)\.(\d+)", said)):
        raise ToolError(f"ptxas does not tell its version; it says {said[:200]!r}. Install it again.")
    return Assembler("ptxas", (int(found[1]), int(found[2])), said, assemble)


def _nvjitlink() -> Assembler:
    try:
        from cuda.bindings import nvjitlink
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path, release = load_nvidia_dynamic_lib("nvJitLink").abs_path, tuple(nvjitlink.version())
    except (ImportError, RuntimeError):
        raise ToolError("nvJitLink was not found. Install ptxgen's `cuda` extra.") from None
    # It gives no patch number, so its file stands for that.
    file = (path, Path(path).stat().st_size, Path(path).stat().st_mtime_ns) if path else None
    return Assembler("nvjitlink", release, f"{release} {file}", partial(_link, nvjitlink))


def _link(nvjitlink: Any, program: Program, target: Target) -> Assembly:
    def log(kind: str) -> str:
        text = bytearray(getattr(nvjitlink, f"get_{kind}_log_size")(handle))
        getattr(nvjitlink, f"get_{kind}_log")(handle, text)
        return text.decode(errors="replace").rstrip("\0")

    options = [f"-arch={target}", "-Xptxas=-v", "-no-cache", *["-lineinfo"] * program.has_line_info]
    handle, text = None, program.ptx.encode() + b"\0"
    try:
        handle = nvjitlink.create(len(options), options)
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, text, len(text), "input.ptx")
        nvjitlink.complete(handle)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, cubin)
        return assembly_of(program, bytes(cubin), log("info"))
    except nvjitlink.nvJitLinkError as error:
        said = program.explain(log("error")) if handle else ""
        raise Rejected(f"nvJitLink refused it for {target}:\n{said or error}") from None
    finally:
        if handle:
            nvjitlink.destroy(handle)


ASSEMBLERS = {"ptxas": _ptxas, "nvjitlink": _nvjitlink}


@cache
def get_assembler(name: str) -> Assembler:
    if name not in ASSEMBLERS:
        raise unknown("assembler", name, ["driver", *ASSEMBLERS])
    return ASSEMBLERS[name]()

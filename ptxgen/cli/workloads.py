"""Making up a launch of a library kernel from `--shape`."""

from typing import TYPE_CHECKING

from ptxgen.cli.resolve import Params, asked_for, catalogue, sizes
from ptxgen.errors import InputError
from ptxgen.ir.program import Manifest

if TYPE_CHECKING:
    from ptxgen.diagnostics.workloads.base import Job
    from ptxgen.isa.chips import Chip


def shape_for(kernel: str, text: str | None) -> list[int]:
    from ptxgen.diagnostics.workloads import WORKLOADS

    usual = WORKLOADS[kernel].to_time
    size = sizes("--shape", text, 8) if text else list(usual)
    if len(size) != len(usual) or 0 in size:
        raise InputError(f"The shape of {kernel} is {len(usual)} sizes from 1 up, such as {','.join(map(str, usual))}.")
    return size


def made_up(
    kernel: str, chip: "Chip", manifest: Manifest, params: Params, shape: str | None
) -> "tuple[Job, list[int]]":
    from ptxgen.diagnostics.workloads import WORKLOADS

    size = shape_for(kernel, shape)
    try:
        found = catalogue()[kernel]
        return WORKLOADS[kernel].job(found, chip, asked_for(found, manifest, params), size), size
    except (MemoryError, OverflowError):
        raise InputError(f"A shape of {size} does not fit in memory; choose a smaller one.") from None

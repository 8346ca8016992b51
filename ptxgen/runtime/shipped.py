"""Choosing the best build of a kernel for a device, among the files that `ptxgen gen` wrote."""

from pathlib import Path
from typing import TYPE_CHECKING

from ptxgen.errors import TargetError
from ptxgen.runtime.function import Function
from ptxgen.runtime.module import Module
from ptxgen.shipping.reading import Shipped, find

if TYPE_CHECKING:
    from ptxgen.runtime.device import Device


def load_best(device: "Device", folder: Path, name: str, assembler: str | None) -> Function:
    found, backend = find(folder, name), device._backend
    if not (runnable := [each for each in found if each.target.runs_on(device.target)]):
        raise TargetError(
            f"{folder} has {name} for {', '.join(each.target.name for each in found)}, and none of those runs on "
            f"{device}.\nGenerate it with --target {device.target} too."
        )

    def by_cubin(each: Shipped) -> bool:
        return bool(each.cubin and backend.has_driver(each.cubin.driver) and backend.runs_cubins_of(each.target))

    # If the driver is too old for them all, loading one says so, and an assembler may still get round that.
    best = max(runnable, key=lambda s: (by_cubin(s) or backend.has_driver(s.manifest.driver), s.target.richness))
    module = Module(device, best.program(), assembler, best.image() if by_cubin(best) else None)
    return module.function(best.manifest.entry)

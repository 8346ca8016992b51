"""What the autotuner found."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path

from attrs import frozen

from ptxgen.builder.kernel import Kernel
from ptxgen.errors import InputError
from ptxgen.ir.program import ParamValue
from ptxgen.kernels import CATALOGUE
from ptxgen.runtime.device import Device
from ptxgen.runtime.timing import Times
from ptxgen.shipping.build_file import set_params


@frozen
class Candidate:
    """One choice of a kernel's parameters, and what became of it."""

    params: Mapping[str, ParamValue]
    dropped: str | None = None
    """Why it cannot be chosen, or None if it can."""
    registers: int | None = None
    """Registers per thread, where ptxas or the driver has told them."""
    times: Times | None = None
    """None if it was not timed."""

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.params.items()) or "the defaults"


def best_index(candidates: "tuple[Candidate, ...]") -> int:
    """Return the position of the fastest usable candidate, or of the first if none was timed."""
    usable = {i: each.times.median if each.times else 0 for i, each in enumerate(candidates) if not each.dropped}
    return min(usable, key=usable.__getitem__)


@frozen
class Tuning:
    """The result of `autotune`. Printing it gives a table of the candidates."""

    kernel: Kernel
    device: Device
    candidates: tuple[Candidate, ...]
    """In the order in which they were given."""
    checked: bool
    """Whether the candidates were run and their results compared."""
    cached: bool = False
    """Whether the times are those of an earlier run."""

    @property
    def best(self) -> Candidate:
        """The fastest candidate. If nothing was timed, the first that was not dropped."""
        return self.candidates[best_index(self.candidates)]

    @property
    def params(self) -> dict[str, ParamValue]:
        """The best candidate's parameters, to pass to `kernel.build`."""
        return dict(self.best.params)

    @property
    def timed(self) -> bool:
        """Whether a GPU timed the candidates."""
        return self.best.times is not None

    def write(self, build_file: str | os.PathLike[str], name: str | None = None) -> None:
        """Set the best parameters in the table `[kernels.NAME]` of a build file. `name` defaults to the kernel's.

        The rest of the file stays as it is. A missing file or table is created, with this GPU as its target.
        """
        if not self.timed:
            raise InputError(f"Nothing was timed on {self.device}, so there is no choice to write; tune on a GPU.")
        path = Path(build_file)
        set_params(path, name or self.kernel.name, self._named_from(path.parent), self.params, self.device.target)

    def _named_from(self, folder: Path) -> str:
        """Return the kernel's name as a build file in `folder` spells it."""
        if CATALOGUE.get(self.kernel.name) is self.kernel:
            return self.kernel.name
        source = os.path.relpath(inspect.unwrap(self.kernel._function).__code__.co_filename, folder)
        return f"{Path(source).as_posix()}:{self.kernel.name}"

    def __str__(self) -> str:
        lines, width = [f"{self.kernel.name} on {self.device}"], max(len(str(each)) for each in self.candidates)
        for each in self.candidates:
            registers = f"{each.registers} registers" if each.registers else ""
            outcome = f"dropped: {each.dropped}" if each.dropped else "not timed"
            if each.times:
                outcome = "{:.1f} µs ({:.1f} to {:.1f})".format(*each.times)
            lines.append(f"{'*' if each is self.best else ' '} {each!s:<{width}}  {registers:>13}  {outcome}")
        if self.timed:
            lines.append(f"The fastest is {self.best}." + " The times are from an earlier run." * self.cached)
        else:
            compared = "The results were compared" if self.checked else "No results were compared"
            lines.append(f"Nothing was timed, since there is no GPU. {compared}, and * marks the first usable choice.")
        return "\n".join(lines)

"""What a folder of generated kernels should hold today: `gen` writes it, and `diff` compares it."""

from collections.abc import Sequence
from pathlib import Path

from ptxgen.cli.resolve import Finder, catalogue
from ptxgen.errors import PtxgenError, TargetError
from ptxgen.isa.targets import Target
from ptxgen.progress import progress_bar
from ptxgen.shipping.build_file import Order
from ptxgen.shipping.writing import folder_of, name_of


def library_orders(targets: Sequence[Target], *, cubin: bool = False, header: bool = False) -> list[Order]:
    return [Order(name, name, {}, tuple(targets), cubin, header) for name in catalogue()]


def make(
    orders: Sequence[Order], build_file: Path | None = None, *, left_out: list[str] | None = None
) -> dict[Path, bytes]:
    """Return the generated files by their paths.

    With `left_out`, a kernel that a target lacks is noted there, and is no error.
    """
    finder, files = Finder(build_file.parent) if build_file else Finder(), dict[Path, bytes]()
    with progress_bar("Generating") as progress:
        for done, order in enumerate(orders):
            progress(done, len(orders))
            programs = []
            for target in order.targets:
                try:
                    programs.append(finder.build(order.kernel, target, order.params))
                except PtxgenError as error:
                    if left_out is not None and isinstance(error, TargetError):
                        left_out.append(f"Left out {order.name}: {' '.join(error.message.splitlines())}")
                        continue
                    if build_file:
                        error.where = (
                            f"{build_file}: in the kernel {order.name!r}, for {target}:\n{error.where}".strip()
                        )
                    raise
            name = order.name or name_of(programs[0])
            files |= folder_of(name, programs, cubin=order.cubin, header=order.header)
    return files


def strays(folder: Path, files: dict[Path, bytes], suffixes: Sequence[str]) -> list[Path]:
    """Return the files in the targets' folders that are not among `files`."""
    stored = (path for path in folder.glob("sm_*/*") if path.suffix in suffixes)
    return sorted(path for path in stored if path.relative_to(folder) not in files)

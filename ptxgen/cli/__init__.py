"""The `ptxgen` command. Exit codes: 0 fine; 1 a finding or a difference; 2 bad usage or input."""

import sys

import typer

from ptxgen.cli import bench, check, diff, doctor, gen, inspect, isa, layout, listing, quantize, run, selftest
from ptxgen.errors import KernelFault, PtxgenError

app = typer.Typer(
    help="Write NVIDIA PTX from Python, check it, and run it on a GPU or on a CPU simulator.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("list")(listing.list_kernels)
app.command("gen")(gen.gen)
app.command("diff")(diff.diff)
app.command("check")(check.check)
app.command("inspect")(inspect.inspect)
app.command("layout")(layout.layout)
app.command("isa")(isa.isa)
app.command("run")(run.run)
app.command("quantize")(quantize.quantize)
app.command("bench")(bench.bench)
app.command("doctor")(doctor.doctor)
app.command("selftest")(selftest.selftest)


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="ptxgen")
    except PtxgenError as error:
        print(error.render(), file=sys.stderr)
        sys.exit(1 if isinstance(error, KernelFault) else 2)

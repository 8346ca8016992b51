"""The `ptxgen` command. Exit codes: 0 fine; 1 a finding or a difference; 2 bad usage or input."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

import ptxgen
from ptxgen.cli import (
    bench,
    check,
    diff,
    doctor,
    gen,
    generate,
    inspect,
    isa,
    layout,
    lift,
    listing,
    quantize,
    run,
    selftest,
)
from ptxgen.cli.resolve import say
from ptxgen.errors import KernelFault, PtxgenError

INTERRUPTED, PIPE_CLOSED = 130, 141
"""The exit codes that a shell reports for a program that SIGINT or SIGPIPE has ended."""


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # Typer would exit with 1, which here means a finding.
            _end(PIPE_CLOSED)


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  ptxgen {line}" for line in lines)


app = typer.Typer(
    cls=_Commands,
    help="Write NVIDIA PTX from Python, check it, and run it on a GPU or on a CPU simulator.",
    epilog=_examples("list", "gen quantize_nvfp4 --target rtx5090", "gen --help"),
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _add(name: str, command: Callable[..., None], *examples: str) -> None:
    """Register a command. Each example is the text that follows the command's name."""
    epilog = _examples(*(f"{name} {example}".rstrip() for example in examples))
    app.command(name, epilog=epilog, short_help=(command.__doc__ or "").partition("\n")[0])(command)


_add("list", listing.list_kernels, "", "--json")
_add(
    "gen",
    gen.gen,
    "quantize --target sm_120a -p scheme=mxfp4",
    "mine.py:scale --target h100 --header -o scale.ptx",
    "kernels.toml -o build",
    "theirs.ptx -p shared=16384 --cubin --header -o build/",
    "--all --target sm_80 --target rtx5090 -o kernels",
)
_add("lift", lift.lift, "theirs.ptx -o kernel.py", "theirs.ptx:attention --shared 49152")
_add("diff", diff.diff, "old.ptx new.ptx", "kernels", "build kernels.toml")
_add("check", check.check, "mine.py:scale --target sm_89", "theirs.ptx --no-ptxas")
_add("inspect", inspect.inspect, "theirs.ptx --threads 128", "gemm_mxfp4 --gpu rtx5090 --shape 2048,2048,1024")
_add(
    "layout", layout.layout, "m16n8k64.e2m1.ue4m3 scale_a", "8x64 --element bf16 -o banks.svg", "'(4,(2,2)):(2,(1,8))'"
)
_add("isa", isa.isa, "cvt.rn.satfinite.e2m1x2.f32", "mma e4m3 --json")
_add("run", run.run, "case.json --sanitize -o results", "case.json --trace %r1,%f2 --thread 5")
_add("quantize", quantize.quantize, "path/to/model --scheme nvfp4 -o model-nvfp4")
_add(
    "generate",
    generate.generate,
    "HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'What is the capital of France?' --max-tokens 16",
    "Qwen/Qwen3-8B --prompt 'Write a haiku.' --weights nvfp4 --temperature 0.7 --device cuda",
)
_add(
    "bench",
    bench.bench,
    "gemm_nvfp4 --shape 4096,4096,4096",
    "mine.py:scale --grid 4096 -a 1048576:f32 -a 0.5",
    "--all -o report.json",
)
_add("doctor", doctor.doctor, "", "--json")
_add("selftest", selftest.selftest, "", "--only e2m1 -o report.json")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ptxgen {ptxgen.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _end(code: int) -> NoReturn:
    """Exit with `code`. Output that cannot be written is dropped, or Python would complain of it as it exits."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)


def main(arguments: list[str] | None = None) -> None:
    try:
        try:
            app(arguments, prog_name="ptxgen")
        except SystemExit:
            sys.stdout.flush()
            raise
    except KeyboardInterrupt:
        _end(INTERRUPTED)
    except BrokenPipeError:
        _end(PIPE_CLOSED)
    except MemoryError:
        with suppress(OSError):
            say("MemoryError: The host ran out of memory; use smaller arrays, or free some.")
        _end(2)
    except (PtxgenError, OSError) as error:
        with suppress(OSError):
            say(error.render() if isinstance(error, PtxgenError) else f"{type(error).__name__}: {error}")
        _end(1 if isinstance(error, KernelFault) else 2)

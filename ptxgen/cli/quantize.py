"""`ptxgen quantize`."""

import json
import re
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from ptxgen.cli.resolve import AsJson, DeviceName, say
from ptxgen.progress import progress_bar


def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A safetensors file, a folder or a hub name.")],
    scheme: Annotated[str, typer.Option("--scheme", "-s", help="nvfp4, mxfp4, mxfp8, fp8, fp8_token or fp8_block.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder for the checkpoint.")],
    skip: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Layers to keep as they are, such as '*.down_proj'.")
    ] = None,
    device: DeviceName = None,
    as_json: AsJson = False,
) -> None:
    """Quantise a model's linear layers into a checkpoint that transformers loads, and show the error of each."""
    from ptxgen import checkpoints

    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the draft is removed.
    try:
        with progress_bar("Quantising") as progress:
            summary = checkpoints.quantize(model, scheme, output, skip=skip or (), device=device, progress=progress)
    finally:
        signal.signal(signal.SIGTERM, previous)

    layers = sorted(summary.layers, key=lambda layer: re.sub(r"\d+", lambda digits: digits[0].zfill(9), layer.name))
    if as_json:
        print(json.dumps(summary._asdict() | {"layers": [layer._asdict() for layer in layers]}, indent=2))
    else:
        names = {name: ascii(name)[1:-1] for name in [*(layer.name for layer in layers), *summary.skipped]}
        width = max(map(len, ["layer", *names.values()]))
        print(f"{'layer':<{width}}{'shape':>14}{'error':>9}")
        for name, shape, error in layers:
            print(f"{names[name]:<{width}}{'x'.join(map(str, shape)):>14}{error:>9.2%}")
        for name, reason in summary.skipped.items():
            print(f"{names[name]:<{width}}  skipped: {reason}")
    sizes = f"{summary.bytes_before / 1e6:,.1f} MB became {summary.bytes_after / 1e6:,.1f} MB"
    say(f"Wrote {output}: {len(layers)} layers in {scheme}, {len(summary.skipped)} skipped; {sizes}.")

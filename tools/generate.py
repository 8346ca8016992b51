"""Rewrite the files that are made from the code: the instruction reference, the builder's type stub, the pictures."""

from pathlib import Path

import reference
import stubs

from ptxgen.diagnostics import pictures
from ptxgen.files import write_files
from ptxgen.layout import Layout
from ptxgen.tiles import SharedLayout, TiledMma

ROOT = Path(__file__).resolve().parent.parent


def _pictures() -> dict[str, pictures.Picture]:
    return {
        "operand": pictures.of_operand(TiledMma("m16n8k16.bf16", (16, 8, 16)), "a"),
        "scales": pictures.of_operand(TiledMma("m16n8k64.e2m1.4X.ue4m3", (16, 8, 128)), "scale_a"),
        "plain-banks": pictures.of_banks(SharedLayout("bf16", Layout((8, 64), (64, 1)))),
        "swizzled-banks": pictures.of_banks(SharedLayout.row_major("bf16", (8, 64))),
    }


def generated() -> dict[Path, str]:
    pages = {ROOT / "isa" / name: text for name, text in reference.pages().items()}
    pages |= {ROOT / "docs/pictures" / f"{name}.svg": picture.svg() for name, picture in _pictures().items()}
    return pages | {ROOT / "ptxgen/builder/calls/instructions.pyi": stubs.stub()}


if __name__ == "__main__":
    write_files({path: text.encode() for path, text in generated().items()})

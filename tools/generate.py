"""Rewrite the files that are made from the instruction table: the reference and the builder's type stub."""

from pathlib import Path

import reference
import stubs

from ptxgen.files import write_files

ROOT = Path(__file__).resolve().parent.parent


def generated() -> dict[Path, str]:
    pages = {ROOT / "isa" / name: text for name, text in reference.pages().items()}
    return pages | {ROOT / "ptxgen/builder/calls/instructions.pyi": stubs.stub()}


if __name__ == "__main__":
    write_files({path: text.encode() for path, text in generated().items()})

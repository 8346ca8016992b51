"""What is public has to stay, so a change to it must be made on purpose, in `surface.txt` too."""

import importlib
import re

from support.paths import ROOT

MODULES = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)


def test_the_public_names_are_the_pinned_ones():
    pinned = {
        line.partition(":")[0]: sorted(line.partition(":")[2].split())
        for line in re.split(r"\n(?=\S)", (ROOT / "tests/surface.txt").read_text())
    }
    assert {name: sorted(importlib.import_module(name).__all__) for name in MODULES} == pinned


def test_every_public_name_exists():
    modules = map(importlib.import_module, MODULES)
    assert [(module, name) for module in modules for name in module.__all__ if not hasattr(module, name)] == []


def test_the_api_page_has_every_module_that_exports_names():
    exporting = [path for path in (ROOT / "ptxgen").rglob("*.py") if re.search("^__all__", path.read_text(), re.M)]
    names = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in exporting}
    assert names == set(MODULES)

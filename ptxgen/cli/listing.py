"""`ptxgen list`."""

import json
from typing import Any

from ptxgen.cli.resolve import AsJson, build_catalogue, catalogue
from ptxgen.isa.targets import TARGETS


def list_kernels(as_json: AsJson = False) -> None:
    """List the library's kernels, with their targets and parameters."""
    available = {target.name: build_catalogue(target)[0] for target in TARGETS}
    rows: list[dict[str, Any]] = [
        {
            "name": name,
            "summary": kernel.summary,
            "targets": [target for target, programs in available.items() if name in programs],
            "params": kernel.defaults,
        }
        for name, kernel in catalogue().items()
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    for row in rows:
        print(f"{row['name']}\n  {row['summary']}")
        print("  params: ", *(f"{name}={value}" for name, value in row["params"].items()))
        print("  targets:", *(["all"] if len(row["targets"]) == len(TARGETS) else row["targets"]))

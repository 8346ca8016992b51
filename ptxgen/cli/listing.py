"""`ptxgen list`."""

import json
from typing import Any

from ptxgen.cli.resolve import AsJson, catalogue
from ptxgen.isa.targets import TARGETS


def list_kernels(as_json: AsJson = False) -> None:
    """List the library's kernels, with their targets and parameters."""
    rows: list[dict[str, Any]] = [
        {
            "name": name,
            "summary": kernel.summary,
            "targets": [target.name for target in TARGETS if kernel._exists_on(target)],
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

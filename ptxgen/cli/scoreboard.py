"""`ptxgen bench --all`."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

from ptxgen.cli.replacing import require_replaceable
from ptxgen.cli.resolve import say
from ptxgen.diagnostics.machine import survey
from ptxgen.diagnostics.scoreboard import report
from ptxgen.diagnostics.scoreboard.supervising import measure
from ptxgen.errors import InputError, NoGpuError
from ptxgen.files import write_files

_LEGEND = "speed is the best peer's time over ours; floor is the time of a copy of the same bytes over ours."


def run_scoreboard(settings: report.Settings, output: Path, as_json: bool) -> bool:
    """Measure the cases, rewriting the report after each figure. Returns whether all our results were right."""
    require_replaceable(output, '"copy_bytes_per_microsecond"')
    try:
        import torch
    except ImportError:
        raise InputError("bench --all takes its inputs and its peers from PyTorch; install torch.") from None
    from ptxgen.diagnostics.scoreboard.measuring import all_cases, work

    is_timed = settings.device.startswith("cuda")
    if is_timed and not torch.cuda.is_available():
        raise NoGpuError(f"torch {torch.__version__} cannot use the GPU; install a build of it for this CUDA driver.")
    names = [case.name for case in all_cases(settings.small)]
    for text in settings.only:
        if not any(text in name for name in names):
            kinds = ", ".join(dict.fromkeys(name.split()[0] for name in names))
            raise InputError(f"No case has {text!r} in its name. The names begin with {kinds}.")
    known: dict[report.Key, report.Facts] = {}
    heading = {"format": report.FORMAT, "device": settings.device, "small": settings.small, "machine": survey()}

    def save(*, complete: bool) -> dict[str, Any]:
        document = heading | {
            "complete": complete,
            "copy_bytes_per_microsecond": known.get(report.COPY, {}).get("bytes_per_microsecond"),
            "cases": [report.row_of(name, known) for name in names if (name, report.INPUTS, "") in known],
        }
        write_files({output: json.dumps(document, indent=1).encode() + b"\n"})
        return document

    show = say if as_json else lambda line: print(line, flush=True)
    save(complete=False)
    show(_LEGEND if is_timed else f"No GPU is used: results are checked on {settings.device}, and nothing is timed.")
    shown: set[str] = set()
    with closing(measure(settings, work, known)) as steps:
        for name, _, _ in steps:
            save(complete=False)
            if name not in shown and known.get((name, report.INPUTS, ""), {}).get("finished"):
                shown.add(name)
                show(report.line_of(report.row_of(name, known)))
    document = save(complete=True)
    for row in document["cases"]:
        if row["candidates"]:
            show(report.choice_line_of(row))
    if as_json:
        print(json.dumps(document, indent=1))
    failed = sum(bool(report.failures_of(row)) for row in document["cases"])
    say(f"{failed} of {len(document['cases'])} cases failed. The report is {output}.")
    return not failed

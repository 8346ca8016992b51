"""The scoreboard's settings, the facts that its steps find, and the report that is made of them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

FORMAT = 1

Key = tuple[str, str, str]
"""A step: its case's name, its role, and the name of its peer or its kernel."""
Facts = dict[str, Any]
INPUTS, OURS, PEER, YARDSTICK, CANDIDATE = "inputs", "ours", "peer", "yardstick", "candidate"
COPY: Key = "", "copy", ""
"""The step that measures the rate of a large copy."""


class Settings(NamedTuple):
    """`only` holds parts of the cases' names, `candidates` limits each case's kernels, and `seconds` each step."""

    device: str
    only: tuple[str, ...]
    small: bool
    candidates: int
    seconds: int

    def wants(self, name: str) -> bool:
        return not self.only or any(text in name for text in self.only)


def row_of(name: str, known: Mapping[Key, Facts]) -> Facts:
    """Return a case's entry in the report. `docs/benchmark.md` lists its keys."""
    inputs, ours = (known.get((name, role, ""), {}) for role in (INPUTS, OURS))
    tolerance, rate = inputs.get("tolerance"), known.get(COPY, {}).get("bytes_per_microsecond")
    peers, yardsticks, kernels = (
        {key[2]: facts for key, facts in known.items() if key[:2] == (name, role)}
        for role in (PEER, YARDSTICK, CANDIDATE)
    )
    candidates = [{"kernel": kernel, **_judged(facts, tolerance)} for kernel, facts in kernels.items()]
    row = {"case": name, **_judged(({"failed": inputs["failed"]} if "failed" in inputs else {}) | ours, tolerance)}
    time, floor = row["microseconds"], inputs["bytes"] / rate if rate and inputs.get("bytes") else None
    best_peer = min((facts["microseconds"] for facts in peers.values() if "microseconds" in facts), default=None)
    times = [None if each["failed"] else each["microseconds"] for each in candidates]
    return row | {
        **{key: inputs.get(key) for key in ("tolerance", "bytes", "operations")},
        "floor_microseconds": floor,
        "speed": best_peer / time if best_peer and time and not row["failed"] else None,
        "peers": peers,
        "yardsticks": yardsticks,
        "default_over_best": times[0] / min(filter(None, times)) if len(times) > 1 and times[0] else None,
        "candidates": candidates,
    }


def _judged(facts: Facts, tolerance: float | None) -> Facts:
    """The time, the error and the failure of a kernel of ours. An error past the tolerance is a failure."""
    error, failed = facts.get("error"), facts.get("failed")
    if error is not None and tolerance is not None and error > tolerance:
        failed = f"The result is wrong: its relative error is {error:.2g}, and {tolerance:.2g} is allowed."
    finite = error if error is None or math.isfinite(error) else None
    return {"microseconds": facts.get("microseconds"), "error": finite, "failed": failed}


def failures_of(row: Facts) -> list[str]:
    """Return what went wrong on our side of a case. A peer that cannot run is no failure of ours."""
    return [each["failed"] for each in (row, *row["candidates"]) if each["failed"]]


def line_of(row: Facts) -> str:
    """Return a case's result as a line of the table."""
    time, parts = row["microseconds"], []
    if time:
        parts.append(f"{time:9.1f} µs")
        parts += [f"speed {row['speed']:.2f}"] if row["speed"] else []
        parts += [f"floor {row['floor_microseconds'] / time:.2f}"] if row["floor_microseconds"] else []
        parts += [f"{row['operations'] / time / 1e6:.0f} TFLOP/s"] if row["operations"] else []
    parts += [] if row["error"] is None else [f"error {row['error']:.1e}"]
    for peer, facts in (row["peers"] | row["yardsticks"]).items():
        if "microseconds" in facts or "failed" in facts:
            parts.append(f"| {peer} " + (f"{facts['microseconds']:.1f}" if "microseconds" in facts else "left out"))
    return f"{row['case']:<46} " + "  ".join(parts) + (f"\n  FAILED: {row['failed']}" if row["failed"] else "")


def choice_line_of(row: Facts) -> str:
    """Return how a case's default kernel compares with its other candidates."""
    ratio, count = row["default_over_best"], len(row["candidates"])
    verdict = (
        f"the default takes {ratio:.2f} times the best of {count} kernels" if ratio else f"{count} kernels checked"
    )
    wrong = [f"\n  FAILED: {each['kernel']}: {each['failed']}" for each in row["candidates"] if each["failed"]]
    return f"{row['case']:<46} {verdict}" + "".join(wrong)

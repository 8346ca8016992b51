"""`ptxgen diff`."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from ptxgen.cli.outputs import library_orders, make, strays
from ptxgen.cli.reports import print_patch
from ptxgen.cli.resolve import AsJson, say
from ptxgen.errors import InputError
from ptxgen.ir.diff.report import SHOWN_LINES, Difference, compare
from ptxgen.ir.program import Program, params_as_json
from ptxgen.isa.targets import target_named
from ptxgen.records import reading
from ptxgen.shipping.binding import MANIFEST_DIGEST, PTX_DIGEST
from ptxgen.shipping.build_file import read_build_file
from ptxgen.shipping.reading import read_manifest

_COMPARED = ".ptx", ".json"


class _Finding(NamedTuple):
    path: Path
    status: str
    message: str
    difference: Difference | None = None

    def as_json(self) -> dict[str, Any]:
        facts = {"path": str(self.path), "status": self.status, "message": self.message}
        return facts | (self.difference.as_json() if self.difference else {})


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD.ptx|DIR", help="A PTX file, or a folder that `gen` wrote.")],
    new: Annotated[
        Path | None,
        typer.Argument(metavar="[NEW.ptx|BUILD.toml]", help="Another PTX file, or the build file of the folder."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare two PTX files, or golden files with today's output, whatever their registers and labels are called."""
    if new is None or old.is_dir():
        findings, verdict = _compare_folder(old, new)
    else:
        difference = compare(Program.read(old), Program.read(new))
        findings = [_Finding(new, "differs", f"{new} differs from {old}.", difference)] if difference else []
        verdict = "" if findings else "They differ in no more than names, comments and spacing."
    if as_json:
        print(json.dumps([finding.as_json() for finding in findings], indent=2))
    for finding in findings:
        if finding.difference and not as_json:
            print_patch(finding.difference.render(SHOWN_LINES if old.is_dir() else None))
    say("\n".join([*(finding.message for finding in findings), verdict]).strip())
    raise typer.Exit(bool(findings))


def _compare_folder(folder: Path, build_file: Path | None) -> tuple[list[_Finding], str]:
    if folder.is_file():
        raise InputError(f"Give a second file to compare {folder} with.")
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}; `ptxgen gen --all -o DIR` makes one.")
    if build_file:
        if build_file.suffix.lower() != ".toml":
            raise InputError(f"A folder is compared with today's output, or a build file's; not with {build_file}.")
        orders = [order._replace(cubin=False, header=False) for order in read_build_file(build_file)]
        today, source = make(orders, build_file), [str(build_file)]
    else:
        targets = [target_named(path.name) for path in sorted(folder.glob("sm_*")) if path.is_dir()]
        if not targets:
            raise InputError(
                f"{folder} has no folder named for a target, such as sm_120a; give the folder above those."
            )
        today = make(library_orders(targets), left_out=[])
        source = ["--all", *(word for target in targets for word in ("--target", target.name))]
    findings = [found for path, data in sorted(today.items()) if (found := _compare(folder / path, data.decode()))]
    found_in = {finding.path.with_suffix("") for finding in findings}
    pairs = [
        folder / path for path in today if path.suffix == ".json" and folder / path.with_suffix("") not in found_in
    ]
    findings += filter(None, map(_unbound, sorted(pairs)))
    for path in strays(folder, today, _COMPARED):
        findings.append(_Finding(path, "orphaned", f"{path} belongs to no kernel of this target; delete it."))
    accept = shlex.join(["ptxgen", "gen", *source, "-o", str(folder)])
    return findings, f"To accept today's output: {accept}" if findings else f"All {len(today)} files match."


def _compare(path: Path, today: str) -> _Finding | None:
    if not path.exists():
        return _Finding(path, "missing", f"{path} is missing.")
    try:
        if path.suffix == ".ptx":
            golden = Program.read(path)
            difference = None if golden.ptx == today else compare(golden, Program(today, "today"))
            return _Finding(path, "differs", f"{path} differs.", difference) if difference else None
        with reading(path, "a JSON manifest") as document:
            changes = _changes(document if isinstance(document, dict) else {}, json.loads(today))
    except InputError as error:
        return _Finding(path, "damaged", f"{path} differs, and cannot be read: {' '.join(str(error).splitlines())}")
    return _Finding(path, "differs", f"{path} differs: {'; '.join(changes)}.") if changes else None


def _unbound(manifest: Path) -> _Finding | None:
    """Return a finding if the PTX is not the very text that its manifest describes, even if only names differ."""
    try:
        read_manifest(manifest).program()
    except InputError as error:
        return _Finding(manifest, "damaged", " ".join(str(error).splitlines()))
    return None


def _changes(stored: dict[str, Any], today: dict[str, Any]) -> list[str]:
    """List the manifest's changed fields, except the cubin and the digests.

    Those follow from what is compared, and older manifests have no digests.
    """
    changes = []
    if isinstance(stored.get("params"), dict):  # Older manifests hold a bare -Infinity.
        stored = stored | {"params": params_as_json(stored["params"])}
    for key in (key for key in stored | today if key not in ("cubin", PTX_DIGEST, MANIFEST_DIGEST)):
        old, new = (json.dumps(side[key], sort_keys=True) if key in side else "absent" for side in (stored, today))
        if old != new:
            changes.append(f"{key} was {old} and is {new}" if len(old + new) < 200 else f"{key} changed")
    return changes

"""Damaged manifests and .npy files give right answers or clear refusals, and a user's files are never replaced."""

import io
import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from ptxgen import Simulator
from ptxgen.errors import InputError, PtxgenError
from ptxgen.runtime.npy import read_numbers
from ptxgen.shipping.reading import read_manifest

SOURCE = """from ptxgen import *
@kernel(block=32, grid="cdiv(n, 32 * per)")
def fill(k, x: Ptr[f32], n: Reg[u32], *, per: int = 4, low: float = float("-inf")):
    for i in range(per):
        at = (k.ctaid.x * 32 + k.tid.x) * per + i
        k.st(x + at, low, when=at < n)
"""
MANIFEST = Path("out/sm_80/fill.json")


@pytest.fixture
def built(cli):
    Path("mine.py").write_text(SOURCE)
    assert cli("gen mine.py:fill -t sm_80 -o out/").code == 0
    return cli


def fills_all():
    sim = Simulator("sm_80")
    sim.load_best("out", "fill").launch(x := sim.zeros(300, "f32"), 300)
    return np.isneginf(x.numpy()).all()


def unbind():
    """Makes the manifest one that the first release wrote, with its bare -Infinity."""
    fields = {key: value for key, value in json.loads(MANIFEST.read_text()).items() if "sha256" not in key}
    MANIFEST.write_text(json.dumps(fields | {"params": {"per": 4, "low": -np.inf}}, indent=2))


def damaged(data, rng, within):
    at, digits = rng.randrange(within), [n for n in range(within) if data[n : n + 1].isdigit()]
    digit, end = rng.choice(digits), at + rng.randint(1, 12)
    return rng.choice(
        [
            data[:at],
            data[:at] + data[end:],
            data[:at] + rng.randbytes(1) + data[at + 1 :],
            data[:at] + rng.choice([b"{", b"(", b'"', b"\0", b"\\", b"-", b"\r", b"[" * 2000]) + data[at:],
            data[:digit] + b"%d" % rng.randrange(10) + data[digit + 1 :],
            data[:digit] + b"9" * rng.choice([1, 20, 400]) + data[digit + 1 :],
        ]
    )


def test_a_damaged_manifest_launches_rightly_or_is_refused(built):
    data, rng, seen = MANIFEST.read_bytes(), random.Random(1), Counter()
    for _ in range(300):
        MANIFEST.write_bytes(changed := damaged(data, rng, len(data)))
        try:
            assert fills_all(), changed
            seen["right"] += 1
        except PtxgenError as error:
            seen["refused", "fill.json" in str(error) or "out has fill for" in str(error)] += 1
    assert seen.keys() == {"right", ("refused", True)}


def test_any_value_in_an_unbound_manifest_loads_or_is_refused(built):
    unbind()
    text, outcomes = MANIFEST.read_text(), set()
    values = None, True, -1, 10**400, 0.5, "", "pred", [], [[]], [10**30], {}, {"float": 3}
    for key in [*json.loads(text), *json.loads(text)["arguments"][0], "tensor_map"]:
        for value in values:
            fields = json.loads(text)
            (fields if key in fields else fields["arguments"][0])[key] = value
            MANIFEST.write_text(json.dumps(fields))
            try:
                outcomes.add(type(fills_all()))
            except PtxgenError:
                outcomes.add(PtxgenError)
    assert outcomes == {np.bool_, PtxgenError}


def test_a_damaged_npy_file_gives_its_own_bytes_or_is_refused(tmp_path):
    values, rng, path, seen = np.arange(24, dtype="f4").reshape(2, 12), random.Random(2), tmp_path / "x.npy", set()
    np.save(file := io.BytesIO(), values)
    for _ in range(600):
        path.write_bytes(changed := damaged(file.getvalue(), rng, file.tell() - values.nbytes))
        try:
            found = read_numbers(path)
            assert (found.shape, found.tobytes()) == (values.shape, values.tobytes()), changed
            seen.add("right")
        except InputError as error:
            seen.add(("refused", "x.npy" in str(error)))
    assert seen == {"right", ("refused", True)}


def test_ptx_beside_the_manifest_of_another_build_is_refused(built):
    Path("build.toml").write_text('targets = "sm_80"\n[kernels.fill]\nkernel = "mine.py:fill"')
    MANIFEST.with_suffix(".ptx").write_text(MANIFEST.with_suffix(".ptx").read_text().replace("%rd", "%address"))
    assert "is not the manifest of" in built("diff out build.toml").err
    built("gen mine.py:fill -t sm_80 -p per=1 -o new/")
    shutil.copy("new/sm_80/fill.ptx", MANIFEST.parent)
    with pytest.raises(InputError, match=r"fill\.json is not the manifest of .*fill\.ptx"):
        fills_all()


def test_an_unbound_manifest_loads_and_a_gen_that_is_killed_over_it_is_noticed(built, monkeypatch):
    Path("build.toml").write_text('targets = "sm_80"\n[kernels.fill]\nkernel = "mine.py:fill"')
    unbind()
    assert (fills_all(), built("diff out build.toml").code) == (True, 0)
    replace = os.replace

    def once(*paths):
        replace(*paths)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", once)
    assert built("gen mine.py:fill -t sm_80 -p per=1 -o out/").code == 130
    with pytest.raises(InputError, match="is not the manifest of"):
        fills_all()


def test_an_infinite_parameter_is_valid_json_and_reads_back(built):
    for option, low in [("", -np.inf), ("-p low=inf", np.inf)]:
        built(f"gen mine.py:fill -t sm_80 {option} -o out/")
        json.loads(MANIFEST.read_text(), parse_constant=pytest.fail)
        assert read_manifest(MANIFEST).manifest.params == {"per": 4, "low": low}


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("mine.py", "gen mine.py:fill -t sm_80 -o mine.py"),
        ("mine.py", "gen mine.py:fill -t sm_80 -o link.ptx"),
        ("notes", "gen mine.py:fill -t sm_80 -o notes"),
        ("k.cubin", "gen mine.py:fill -t sm_80 --cubin -o k.ptx"),
        ("src/fill.h", "gen mine.py:fill -t sm_80 --header -o src/"),
        ("src/sm_80/fill.ptx", "gen mine.py:fill -t sm_80 -o src/"),
        ("src/sm_80/fill.json", "gen mine.py:fill -t sm_80 -o src/"),
        ("config.json", "selftest -o config.json"),
    ],
)
def test_a_users_file_is_not_replaced_and_nothing_else_is_written(cli, path, command):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path("link.ptx").symlink_to("mine.py")
    for name in (path, "mine.py"):
        Path(name).write_text(SOURCE)
    before, done = set(Path().rglob("*")), cli(command)
    assert (done.code, Path(path).read_text(), set(Path().rglob("*"))) == (2, SOURCE, before)
    assert "was not written by ptxgen" in done.err


def test_our_own_files_are_replaced_even_after_an_editor_saved_them(built):
    for line in ("-o any.txt", "--header -o out/"):
        assert built(f"gen mine.py:fill -t sm_80 {line}").code == 0
        for path in [Path("any.txt"), *Path("out").rglob("*.*")]:
            path.write_bytes(path.read_bytes().decode("latin-1").encode("utf-16"))
        assert built(f"gen mine.py:fill -t sm_80 -p per=2 {line}").code == 0
    assert fills_all()

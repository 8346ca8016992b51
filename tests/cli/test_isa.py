import json

import pytest


def test_a_spelling_gives_its_targets_and_floor(cli):
    done = cli("isa cvt.rn.satfinite.e2m1x2.f32 --json")
    facts = json.loads(done.out)
    assert (done.code, facts["ptx"]) == (0, "8.6")
    assert {"sm_100a", "sm_120f"} <= set(facts["targets"])
    assert not {"sm_90a", "sm_120"} & set(facts["targets"])
    assert cli("isa cvt.satfinite.rn.e2m1x2.f32 --json").out == done.out


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("wgmma.fence.sync.aligned", "sm_90a, PTX 8.0"),
        ("%cluster_ctarank", "sm_90 or later, PTX 7.8"),
        ("stmatrix", "stmatrix.sync.aligned.m16n8"),
        ("mma MXF4NVF4", "scale_vec::4X"),
        ("cp.async.bulk.te", "cp.async.bulk.tensor"),
        ("tcgen05.mma", "kind::"),
    ],
)
def test_a_whole_or_a_part_is_described(cli, query, expected):
    done = cli(f"isa {query}")
    assert done.code == 0
    assert expected in done.out


def test_a_part_lists_its_rows_as_json(cli):
    rows = json.loads(cli("isa movmatrix --json").out)
    assert [(row["pattern"], row["ptx"]) for row in rows] == [("movmatrix.sync.aligned.m8n8.trans.b16", "7.8")]


def test_no_match_exits_1_with_the_nearest(cli):
    done = cli("isa ld.globl.f32")
    assert (done.code, done.out) == (1, "")
    assert "ld.global.f32" in done.err
    assert cli("isa '' --json")[:2] == (1, "[]\n")

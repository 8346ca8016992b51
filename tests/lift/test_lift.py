"""Lifted PTX, built again, must do what the original does."""

import random
from contextlib import suppress
from pathlib import Path

import pytest
from attrs import evolve
from support.lifting import lifted
from support.paths import outside
from support.probes import FORMS, instance, probe, sample

from ptxgen import Program, Simulator
from ptxgen.diagnostics.workloads import WORKLOADS
from ptxgen.errors import TargetError, UnsupportedError
from ptxgen.isa.chips import nearest_chip
from ptxgen.kernels import CATALOGUE
from ptxgen.runtime.case import Case
from ptxgen.toolchain.ptxas import assemble


def module(body, before="", name="test", params=".param .u64 out"):
    return f""".version 8.0
.target sm_90
.address_size 64
{before}
.visible .entry {name}({params}) {{
.reg .pred p; .reg .b32 t, x, y, fuel, r<4>; .reg .b64 a, offset; .reg .f32 f;
mov.u32 t, %tid.x; mov.u32 x, t; mov.u32 y, 1; mov.u32 fuel, 0;
{body}
end:
ld.param.u64 a, [out]; mul.wide.u32 offset, t, 8; add.u64 a, a, offset;
st.global.v2.u32 [a], {{x, y}};
}}"""


def results(ptx, *more):
    sim = Simulator("sm_90")
    out = sim.zeros(64, "u32")
    sim.load(ptx).launch(out, *more, grid=1, block=32)
    return out.numpy().tolist()


def same(ptx, *more):
    text, program = lifted(ptx)
    assert results(program, *more) == results(ptx, *more), text
    return text


@pytest.mark.parametrize(
    ("folder", "pattern"),
    [
        ("cases", "nvcc_*"),
        ("cases", "*_sm90"),
        pytest.param("cases", "triton_*", marks=pytest.mark.full),
        pytest.param("blackwell_cases", "*", marks=pytest.mark.full),
    ],
)
def test_every_reference_case_gives_its_answer_with_no_raw_instruction(folder, pattern):
    paths = sorted(outside(folder).glob(f"{pattern}/case.json"))
    assert paths
    for path in paths:
        case = Case.read(path)
        text, program = lifted(case.program)
        buffers = evolve(case, program=Program(program.ptx)).run(Simulator(program.target, sanitize=True))
        wrong = [b.expectation.difference(buffers[label]) for label, b in case.buffers.items() if b.expectation]
        assert ("k.raw" in text, any(wrong)) == (False, False), path


@pytest.mark.parametrize("name", sorted(CATALOGUE))
@pytest.mark.sweep(20)
def test_a_library_kernel_keeps_its_result_and_its_manifest(monkeypatch, name):
    """The kernels take turns among the targets."""

    def load_lifted(original):
        text, program = lifted(original)
        assert "k.raw" not in text
        before, after = (
            (m.entry, m.block, m.cluster, m.dynamic_shared, m.dependent, [(a.type, a.tensor_map) for a in m.arguments])
            for m in (original.manifest, program.manifest)
        )
        assert before == after
        loaded.append(program)
        return load(evolve(program, manifest=original.manifest))

    loaded, kernel, workload = [], CATALOGUE[name], WORKLOADS[name]
    targets = ["sm_80", "sm_90a", "sm_100a", "sm_120a"] * 2
    for target in targets[sorted(CATALOGUE).index(name) % 4 :]:
        with suppress(TargetError):
            sim = Simulator(kernel.build(target).target, sums="fast")
            break
    trial = workload.job(kernel, nearest_chip(sim.target), kernel.defaults, workload.to_try).trial(sim.target)
    load = sim.load
    monkeypatch.setattr(sim, "load", load_lifted)
    assert trial.against_host(trial.run(sim)) is None
    assert loaded


def test_a_manifest_beside_the_ptx_gives_types_and_the_grid(cli):
    Path("mine.py").write_text(
        "from ptxgen import *\n@kernel(block=32, grid='cdiv(k, 32)')\n"
        "def mine(b, x: Ptr[f16], k: Reg[u32]):\n    b.st(x + k, b.ld(b.shared(f16, 8, dynamic=True)))\n"
    )
    assert cli("gen mine.py:mine -t sm_80 -o mine.ptx").code == 0
    text = cli("lift mine.ptx").out
    assert all(part in text for part in ("x: Ptr[f16]", 'grid=("cdiv(k_1, 32)"', "k.shared(b8, 16,")), text


@pytest.mark.parametrize("seed", range(160))
@pytest.mark.sweep(8)
def test_any_tangle_of_branches_is_structured(seed):
    rng, lines = random.Random(seed), []
    count, is_forward = rng.randint(2, 12), seed % 3 == 0
    for block in range(count):
        lines += [f"L{block}:", "add.u32 fuel, fuel, 1; setp.gt.u32 p, fuel, 24; @p bra end;" * (not is_forward)]
        a, b = rng.sample("xy", 2)
        lines += [f"mad.lo.u32 r0, {a}, {rng.randrange(3, 99, 2)}, {b}; mov.u32 {a}, {b}; shr.u32 {b}, r0, 1;"]
        targets = [f"L{n}" for n in range(block + 1 if is_forward else 0, count)] + ["end"]
        for _ in range(rng.randint(0, 2)):
            lines += [f"and.b32 r1, r0, {rng.randint(1, 7)}; setp.eq.u32 p, r1, 0;"]
            guarded = rng.choice([f"bra {rng.choice(targets)}"] * 5 + ["add.u32 x, x, 5", "min.u32 y, y, 99", "ret"])
            lines += [f"@{rng.choice(['', '!'])}p {guarded};"]
        lines += [f"bra {rng.choice(targets)};"] * (rng.random() < 0.3)
    same(module("\n".join(lines)))


def test_a_loop_and_a_choice_read_as_such():
    text = same(
        module("""again: and.b32 r0, x, 1; setp.eq.u32 p, r0, 0; @p bra even;
        add.u32 y, y, x; bra joined;
        even: shl.b32 y, y, 1;
        joined: shr.u32 x, x, 1; setp.ne.u32 p, x, 0; @p bra again;""")
    )
    loop = "with k.loop(): with k.if_((x & 1) != 0): y += x with k.else_(): y <<= 1 x >>= 1 k.break_(when=x == 0)"
    assert loop in " ".join(text.split())
    assert "out: Ptr[b32]" in text


def test_a_loop_stays_rolled():
    text, program = lifted(module('again: .pragma "nounroll"; add.u32 x, x, 7; setp.lt.u32 p, x, 99; @p bra again;'))
    assert "k.loop(unroll=False)" in text
    assert '$loop0:\n    .pragma "nounroll";' in program.ptx
    assert assemble(program).cubin


def test_nesting_beyond_what_python_compiles_is_flattened():
    opening = "".join(f"setp.eq.u32 p, t, {n}; @p bra L{n}; add.u32 x, x, {n};\n" for n in range(30))
    assert "state" in same(module(opening + "".join(f"L{n}: mul.lo.u32 x, x, 3;\n" for n in reversed(range(30)))))


def test_a_jump_table_is_lifted():
    same(module("and.b32 r0, t, 1; to: .branchtargets A, B; brx.idx r0, to; A: add.u32 x, x, 9; B: add.u32 y, x, 2;"))


def test_constants_keep_their_bits():
    for bits in ("7FC12345", "FF800000", "80000000", "00000001", "7F7FFFFF", "3DCCCCCD"):
        same(module(f"mov.f32 f, 0f{bits}; mov.b32 x, f; abs.f32 f, f; mov.b32 y, f;"))


def test_structs_are_passed_to_kernels_and_functions():
    function = """.shared .b32 cell;
    .func (.param .b32 sum) total(.param .align 4 .b8 pair[8]) {
    .reg .b32 a, b; ld.param.s8 a, [pair+1]; ld.param.u32 b, [pair+4]; add.u32 a, a, b;
    st.shared.u32 [cell], 7; st.param.b32 [sum], a; ret; }"""
    body = """{ .param .align 4 .b8 pair[8]; .param .b32 sum; ld.param.u8 r0, [s+3]; ld.param.u32 r1, [s+4];
    st.param.b8 [pair+1], r0; st.param.b32 [pair+4], r1; call (sum), total, (pair); ld.param.b32 x, [sum]; }
    ld.shared.u32 y, [cell];"""
    text = same(module(body, function, params=".param .u64 out, .param .align 4 .b8 s[8]"), bytes(range(250, 242, -1)))
    assert "s: Annotated[Struct, 8, 4]" in text


def test_functions_may_call_each_other_and_be_called_through_pointers():
    functions = """.func (.reg .b32 d) odd(.reg .b32 n);
    .func (.reg .b32 d) even(.reg .b32 n) { .reg .pred p; .reg .b32 m;
    mov.b32 d, 1; setp.eq.u32 p, n, 0; @p ret; sub.u32 m, n, 1; call (d), odd, (m); ret; }
    .func (.reg .b32 d) odd(.reg .b32 n) { .reg .pred p; .reg .b32 m;
    mov.b32 d, 0; setp.eq.u32 p, n, 0; @p ret; setp.gt.u32 p, n, 99; @p bra wrong;
    sub.u32 m, n, 1; call (d), even, (m); ret; wrong: trap; }
    .global .u64 table[2] = {even, odd};"""
    body = """and.b32 r0, t, 1; mov.u64 a, table; mad.wide.u32 a, r0, 8, a; ld.global.u64 a, [a]; shr.u32 r1, t, 2;
    kind: .callprototype (.reg .b32 _) _ (.reg .b32 _); call (x), a, (r1), kind;"""
    same(module(body, functions))
    assert assemble(lifted(module(body, functions))[1]).cubin


@pytest.mark.parametrize("name", ["class", "kernel", "k", "u32", "a$b", "_x", "math", "__import__"])
def test_no_name_of_the_ptx_disturbs_the_python(cli, name):
    body = """.reg .b32 k, f32, lambda, %print, $1; .pragma "'); raise SystemExit #";
    add.u32 k, t, 1; mul.lo.u32 f32, k, k; add.u32 lambda, f32, f32; xor.b32 %print, lambda, lambda;
    add.u32 $1, %print, %print; add.u32 x, $1, $1; add.u32 y, k, lambda; // \"\"\" raise SystemExit"""
    Path("a '''.ptx").write_text(ptx := module(body, name=name))
    assert cli("""lift "a '''.ptx" -o lifted.py""").code == 0
    assert "SystemExit" not in Path("lifted.py").read_text()
    again = Program(cli(f"gen 'lifted.py:{name}' -t sm_90").out)
    assert (again.entry().name, results(again)) == (name, results(ptx))


def test_an_existing_file_is_replaced_only_when_asked(cli):
    Path("k.ptx").write_text(module(""))
    assert [cli("lift k.ptx -o k.py").code for _ in range(2)] == [0, 0]
    Path("k.py").write_text(edited := Path("k.py").read_text() + "# Mine.\n")
    assert (cli("lift k.ptx -o k.py").code, Path("k.py").read_text()) == (2, edited)
    assert (cli("lift k.ptx -o k.ptx --force").code, Path("k.ptx").read_text()) == (2, module(""))
    assert cli("lift k.ptx -o k.py --force").code == 0
    assert Path("k.py").read_text() == cli("lift k.ptx").out != edited


@pytest.mark.parametrize(
    ("body", "before", "reason"),
    [
        ("call other;", ".extern .func other();", "not defined in this file"),
        ("mov.u64 a, other;", ".extern .func other();", "takes the address of other"),
        ("mov.u64 a, v;", ".global .u32 w; .global .u64 v = w;", "starts with the address of w"),
    ],
)
def test_what_the_builder_cannot_write_is_refused(body, before, reason):
    with pytest.raises(UnsupportedError, match=reason):
        lifted(module(body, before))


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.text[:60])
@pytest.mark.sweep(40)
def test_an_instruction_of_each_row_is_lifted_to_its_method(form):
    variant = sample(form)[0]
    if variant.name not in ("call", "bra", "brx.idx") and "param" not in variant.spelling:
        keep = [f"st.global.{type_} [%b64_7], %{type_}_0;" for type_ in ("b8", "b16", "b32", "b64")]
        text, _ = lifted(probe([instance(variant), *keep, "@%pred_0 trap;"], next(iter(variant.needs.floors))))
        unlisted = "mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.f16.e"  # The method adds `.kind::f8f6f4`.
        assert ("k.raw" in text) == variant.spelling.startswith(("wmma", "alloca", "stack", unlisted))

"""Ordinary mistakes of kernel authors. Each kernel has one on its marked line, or with `ok` is the corrected twin."""

import inspect

import pytest

from ptxgen import Ptr, Reg, b32, e2m1x2, e4m3x2, f16x2, f32, kernel, u8, u32, u64
from ptxgen.errors import BuildError
from ptxgen.toolchain.ptxas import assemble

CASES = []


def mistake(message, target="sm_120a", fixed_target=None):
    def register(body):
        CASES.append(pytest.param(body, message, target, fixed_target or target, id=body.__name__))

    return register


def scaled(k, i, kind="mxf4nvf4", **options):
    word = i.view(b32)
    options |= {"kind": kind, "types": ("e2m1", "e2m1"), "scale_a": word, "scale_b": word}
    return ["m16n8k64", [word] * 4, [word] * 2, [0.0] * 4], options


@mistake(r"must be e2m1x2, not u32\..*k\.unpack")
def m01_a_word_as_the_source_of_an_fp4_cvt(k, p, x, i, ok):
    k.cvt(f16x2, k.unpack(i, e2m1x2)[0] if ok else i, source="e2m1x2")  # <-


@mistake(r"Expected u32, not u64\. Convert it with k\.cvt\(u32, x\)")
def m02_a_wide_operand(k, p, x, i, ok):
    i + (k.cvt(u32, k.mov(u64, 1)) if ok else k.mov(u64, 1))  # <-


@mistake(r"(?s)does not exist on sm_90.*sm_100, sm_110 or sm_120 family.*k\.convert", "sm_90", "sm_100f")
def m03_fp4_cvt_on_hopper(k, p, x, i, ok):
    k.cvt(f16x2, k.ld(p.view(e2m1x2)))  # <-


@mistake('use target="sm_120a"', "sm_120", "sm_120a")
def m04_block_scaling_without_the_suffix(k, p, x, i, ok):
    arguments, options = scaled(k, i, scale_vec="4X", scale_type="ue4m3")
    k.mma(*arguments, **options)  # <-


@mistake("It needs sm_90a", "sm_120a", "sm_90a")
def m05_wgmma_on_blackwell(k, p, x, i, ok):
    k.wgmma_fence()  # <-


@mistake(r"must be 4 registers, not 2")
def m07_a_short_fragment(k, p, x, i, ok):
    k.mma("m16n8k16", [i] * (4 if ok else 2), [i] * 2, [0.0] * 4, types=("f16", "f16"))  # <-


@mistake("gives 4 registers, so out takes 4, not 2")
def m08_ldmatrix_into_too_few(k, p, x, i, ok):
    k.ldmatrix(k.shared(u8, 512), 4, out=k.vars(b32, 4 if ok else 2, 0))  # <-


@mistake(r"has no shape='m16n16k16'; it takes .*'m16n8k16'")
def m09_a_shape_that_does_not_exist(k, p, x, i, ok):
    k.mma("m16n8k16" if ok else "m16n16k16", [i] * 4, [i] * 2, [0.0] * 4, types=("f16", "f16"))  # <-


@mistake(r"'4X'.*it takes 'mxf4nvf4'|has no scale_vec='4X'; it takes '2X'")
def m10_the_wrong_scale_vector(k, p, x, i, ok):
    arguments, options = scaled(k, i, "mxf4", scale_vec="2X" if ok else "4X")
    k.mma(*arguments, **options)  # <-


@mistake("has no scale_type='ue4m3'; it takes 'ue8m0'")
def m11_the_wrong_scale_type(k, p, x, i, ok):
    arguments, options = scaled(k, i, scale_vec="2X", scale_type="ue8m0" if ok else "ue4m3")
    k.mma(*arguments, **options)  # <-


@mistake("select_a .* must be 0, not 1")
def m12_a_selector_out_of_range(k, p, x, i, ok):
    arguments, options = scaled(k, i, scale_vec="4X", scale_type="ue4m3", select_a=(0, 1) if ok else (1, 0))
    k.mma(*arguments, **options)  # <-


@mistake("requires satfinite; leave that out")
def m13_fp8_without_saturation(k, p, x, i, ok):
    k.cvt(e4m3x2, x, x, satfinite=ok)  # <-


@mistake("must be 16, not 8")
def m14_a_short_cg_copy(k, p, x, i, ok):
    k.cp_async(k.shared(f32, 4), p, 8, cache="ca" if ok else "cg")  # <-


@mistake("has no cache='gc'; it takes .*'cg'")
def m15_a_misspelled_qualifier(k, p, x, i, ok):
    k.ld(p, cache="cg" if ok else "gc")  # <-


@mistake(r"takes the operands \(a, b, c\); it was given 2")
def m16_a_missing_operand(k, p, x, i, ok):
    k.fma(*[x] * (3 if ok else 2))  # <-


@mistake("Did you mean 'done'")
def m17_an_undefined_label(k, p, x, i, ok):
    with k.block("done"):
        k.break_("done" if ok else "dnoe", when=i < 4)  # <-


@mistake(r"Expected f32, not u32\. Convert it with k\.cvt\(f32, x\)")
def m18_a_float_plus_an_integer(k, p, x, i, ok):
    x + (k.cvt(f32, i) if ok else i)  # <-


@mistake("index them 0 to 3, not 4")
def m19_an_index_past_the_registers(k, p, x, i, ok):
    k.st(p, k.vars(f32, 4, 0.0)[3 if ok else 4])  # <-


@mistake("must be 0 to 15, not 16")
def m20_barrier_sixteen(k, p, x, i, ok):
    k.bar_sync(15 if ok else 16)  # <-


@mistake("does not fit u32, which holds 0 to 4294967295")
def m21_a_constant_too_large(k, p, x, i, ok):
    k.mov(u64 if ok else u32, 2**32 + 5)  # <-


@mistake(r"k\.var\(f32, 0\.0\)")
def m22_an_accumulator_never_zeroed(k, p, x, i, ok):
    k.vars(f32, 4, 0.0) if ok else k.vars(f32, 4)  # <-


@mistake(r"Use `with k\.if_")
def m23_a_python_if_on_a_register(k, p, x, i, ok):
    if ok or i < 4:  # <-
        k.st(p, x, when=i < 4)


@mistake(r"(?s)reads total and then rebinds it.*k\.var")
def m24_rebinding_in_a_device_loop(k, p, x, i, ok):
    total = k.var(x) if ok else x
    with k.for_(i):
        total += x  # <-
        k.st(p, total)


@mistake("belongs to another kernel or function; pass it as an argument")
def m25_a_register_of_another_kernel(k, p, x, i, ok):
    kept = []
    kernel(keeper(kept)).build("sm_80")
    k.st(p + (k.tid.x if ok else kept[0]), x)  # <-


def keeper(kept):
    def other(k):
        kept.append(k.tid.x)

    return other


@mistake("a block on sm_120a has 101376", "sm_120a", "sm_90a")
def m26_too_much_shared_memory(k, p, x, i, ok):
    k.shared(u8, 200_000, dynamic=True)  # <-


@mistake(r"(?s)aligned to 16 bytes, but its address is 4 past.*multiple of 16 bytes, or a narrower")
def m27_a_misaligned_vector(k, p, x, i, ok):
    k.ld(p + 4 * i + (4 if ok else 1), vec=4)  # <-


@mistake("start at an index from 0 to 63")
def m28_a_store_past_a_declared_array(k, p, x, i, ok):
    k.st(p.sized(64) + (63 if ok else 64), x)  # <-


@mistake("start at an index from 0 to 127")
def m29_a_store_past_shared_memory(k, p, x, i, ok):
    k.st(k.shared(f32, 32 * 4) + (31 if ok else 40) * 4, x)  # <-


def build(body, target, ok, **options):
    @kernel(**options)
    def sample(k, p: Ptr[f32], x: Reg[f32], i: Reg[u32]):
        body(k, p, x, i, ok)

    return sample.build(target)


@pytest.mark.parametrize(("body", "message", "target", "fixed_target"), CASES)
def test_a_mistake_is_refused_at_its_line_and_its_twin_assembles(body, message, target, fixed_target):
    with pytest.raises(BuildError, match=message) as caught:
        build(body, target, False)
    lines, first = inspect.getsourcelines(body)
    (marked,) = (first + n for n, line in enumerate(lines) if "# <-" in line)
    assert caught.value.where.startswith(f"{__file__}:{marked}: in kernel 'sample'\n")
    assert assemble(build(body, fixed_target, True)).cubin


def test_m06_a_version_too_old_for_the_target():
    def body(*_):
        pass

    with pytest.raises(BuildError, match=r'(?s)sm_121a needs \.version 8\.8.*ptx="8\.8"') as caught:
        build(body, "sm_121a", True, ptx="8.7")
    assert caught.value.where.endswith("@kernel(**options)")
    assert assemble(build(body, "sm_121a", True, ptx="8.8")).cubin

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import ptxgen
from ptxgen import Ptr, Reg, f32, formats, kernel, u8, u32
from ptxgen.errors import InputError
from ptxgen.formats import ELEMENTS, SCHEMES, Scheme, get_scheme
from ptxgen.formats.schemes import LAYOUTS, SCALE_TYPES, VALUES
from ptxgen.runtime import dlpack

ONE_TO_A_BYTE = ("e2m3", "e3m2", "e2m1")


@pytest.mark.parametrize(
    ("what", "element", "storage", "ptx"),
    [
        ("nvfp4", "e2m1", "e2m1x2", ptxgen.e2m1x2),
        ("int4", "s4", "u32", u32),
        ("Q8F", "s8", "s8", ptxgen.s8),
        (Scheme("e4m3", store="u32"), "e4m3", "u32", u32),
        ("flex32", "flex32", "f32", f32),
        ("tf32", "tf32", "f32", ptxgen.tf32),
        ("ue4m3", "ue4m3", "e4m3", ptxgen.e4m3),
        ("bool_u32", "bool_u32", "u32", u32),
        (np.bool_, "bool", "bool", u8),
        (torch.float4_e2m1fn_x2, "e2m1", "e2m1x2", ptxgen.e2m1x2),
        (ml_dtypes.float8_e8m0fnu, "ue8m0", "ue8m0", ptxgen.ue8m0),
        (ptxgen.bf16, "bf16", "bf16", ptxgen.bf16),
        ("uint16", "u16", "u16", ptxgen.u16),
    ],
    ids=str,
)
def test_any_name_gives_the_element_its_storage_and_its_ptx_type(what, element, storage, ptx):
    found = formats.element_type(what), formats.storage_type(what), formats.ptx_type(what)
    assert found == (ELEMENTS[element], ELEMENTS[storage], ptx)


@pytest.mark.parametrize("name", [name for name in ELEMENTS if name not in ONE_TO_A_BYTE])
def test_each_library_agrees_with_the_name_that_it_is_given(name, tmp_path):
    stored, tensor = formats.storage_type(name), torch.zeros(2, 8, dtype=torch.uint8).view(formats.to_torch(name))
    theirs = dlpack._open(capsule := tensor.__dlpack__())[0].dtype
    assert (theirs.code, theirs.bits, theirs.lanes) == formats.to_dlpack(name), capsule
    save_file({"x": tensor}, tmp_path / "x.safetensors")
    with safe_open(tmp_path / "x.safetensors", "pt") as file:
        assert file.get_slice("x").get_dtype() == formats.to_safetensors(name)
    assert formats.to_numpy(name).itemsize == tensor.itemsize == stored.bits // 8
    back = formats.from_dlpack(*formats.to_dlpack(name)), formats.from_safetensors(formats.to_safetensors(name))
    assert {*back, formats.storage_type(tensor.dtype), formats.storage_type(formats.to_numpy(name))} == {stored}


@pytest.mark.parametrize("name", ONE_TO_A_BYTE)
def test_a_type_that_a_library_lacks_names_what_works(name):
    assert ml_dtypes.finfo(formats.to_numpy(name)).max == VALUES[name].highest
    for convert in (formats.to_torch, formats.to_safetensors):
        with pytest.raises(InputError, match='store="u32"'):
            convert(name)


@pytest.mark.parametrize("what", ["fp5", np.complex64, None, object, torch.float8_e4m3fnuz, ptxgen.b32], ids=str)
def test_what_is_no_element_is_refused(what):
    with pytest.raises(InputError):
        formats.element_type(what)


def test_the_integer_ranges_are_cubecls():
    ranges = {name: VALUES[name][1:] for name in VALUES if name[0] == "q"}
    assert ranges == {
        "q8f": (-128, 127),
        "q8s": (-127, 127),
        "q4f": (-8, 7),
        "q4s": (-7, 7),
        "q2f": (-2, 1),
        "q2s": (-1, 1),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q4s,store=native", "q4s values have no store 'native'; use 'u32'"),
        ("e2m1,store=native", "use 'pairs' or 'u32'"),
        ("e4m3,store=pairs", "use 'native' or 'u32'"),
        ("nvfp4,axis=-2", 'for store="u32" also -2'),
        ("fp8,two_level=true", "two levels are for ue4m3 and f16"),
        ("fp8,layout=interleaved", 'use "plain"'),
        ("fp8,packed_scales=true", "Only ue8m0"),
        ("int8,recipe=floor", "use 'divide' or 'compressed-tensors'"),
        ("mxfp4,layuot=tma", "Did you mean 'layout'"),
        ("mxfp4,two_level=maybe", "Choose from: true, false"),
        ("int8,granularity=0", "A granularity is"),
        ("int8,granularity=1x2x3", "A granularity is"),
        ("int8,scale=u8", "Choose from: f32"),
        ("mxpf4", "Did you mean 'mxfp4'"),
    ],
)
def test_an_impossible_scheme_names_what_works(text, message):
    with pytest.raises(InputError, match=message):
        get_scheme(text)


def test_every_scheme_is_made_or_refused_and_reads_back_from_its_text():
    made = 0
    for value, block, scale, store, layout, flag in itertools.product(
        VALUES, ["tensor", "column", 32, (4, 8)], SCALE_TYPES, ["native", "pairs", "u32"], LAYOUTS, [False, True]
    ):
        try:
            scheme = Scheme(
                value, block, scale, store=store, layout=layout, two_level=flag, axis=-1 - (flag and store == "u32")
            )
        except InputError:
            continue
        made += 1
        assert get_scheme(scheme.text) == get_scheme(str(scheme)) == scheme
    assert made > 900
    assert [str(scheme) for scheme in SCHEMES.values()] == list(SCHEMES)


def test_a_view_at_a_byte_offset_on_the_host_on_a_device_and_in_a_kernel(backend):
    @kernel(block=1)
    def second(k, out: Ptr[f32], blob: Ptr[u8], offset: Reg[u32]):
        k.st(out, k.ld(blob.view(f32, offset)) + k.ld(blob.view(f32, 8)))

    blob = bytearray(16)
    formats.view_at(blob, 4, "flex32", 2)[:] = 1.5, 10
    on_device = backend.array(formats.view_at(blob, 0, "u8"))
    backend.load(second.build(backend.target)).launch(on_device.view("f32", (), 12), on_device, 4, grid=1)
    assert on_device.view("f32", offset=4).numpy().tolist() == [1.5, 10, 11.5]
    for offset, shape, message in [
        (2, 1, "misaligned"),
        (12, 2, "outside the 16"),
        (-4, 1, "outside"),
        (0.5, 1, "whole"),
    ]:
        with pytest.raises(InputError, match=message):
            formats.view_at(blob, offset, "f32", shape)
        with pytest.raises(InputError, match=message):
            on_device.view("f32", shape, offset)


def test_a_misaligned_view_is_refused_after_an_aligned_one(backend):
    @kernel(block=1)
    def wide(k, x: Ptr[f32]):
        k.st(x, [k.mov(f32, 1.0)] * 4)

    function, x = backend.load(wide.build(backend.target)), backend.zeros(12, "f32")
    function.launch(x, grid=1), function.launch(x.view("f32", 4, 32), grid=1)
    with pytest.raises(InputError, match="starts 4 past"):
        function.launch(x.view("f32", 4, 4), grid=1)
    assert x.numpy().tolist() == [1] * 4 + [0] * 4 + [1] * 4

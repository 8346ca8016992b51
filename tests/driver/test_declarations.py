"""Our ctypes declarations, held against cuda.h by the C++ compiler."""

import ctypes
import re
from pathlib import Path

import pytest
import torch
from support.native import INCLUDE, gxx

from ptxgen import TARGETS
from ptxgen.driver import declarations
from ptxgen.driver.declarations import SIGNATURES, Constant
from ptxgen.driver.status import STICKY, Status
from ptxgen.runtime import dlpack

PRELUDE = """
#include <cuda.h>
#include <cstddef>
#include <tuple>
#include <cudaTypedefs.h>
#undef cuEventElapsedTime
extern "C" std::remove_pointer_t<PFN_cuEventElapsedTime_v2000> cuEventElapsedTime;
template <int I, class... A> auto argument(CUresult (*)(A...)) -> std::tuple_element_t<I, std::tuple<A...>>;
template <class... A> constexpr int arity(CUresult (*)(A...)) { return sizeof...(A); }
"""


def check(assertions, header=""):
    source = (header if "<cuda/" in header else PRELUDE + header) + "".join(
        f'\nstatic_assert({line}, "");' for line in assertions
    )
    gxx(f"{INCLUDE}/cccl", "-std=c++17", "-fsyntax-only", "-x", "c++", "-", source=source)


def test_every_signature_is_that_of_the_header():
    assertions = []
    for name, arguments in SIGNATURES.items():
        assertions.append(f"arity({name}) == {len(arguments)}")
        for position, ours in enumerate(arguments):
            theirs = f"decltype(argument<{position}>({name}))"
            typed = issubclass(ours, ctypes._Pointer)
            is_pointer = typed or ours in (ctypes.c_void_p, ctypes.c_char_p)
            assertions += [
                f"sizeof({theirs}) == {ctypes.sizeof(ours)}",
                f"std::is_pointer_v<{theirs}> == {is_pointer:d}",
            ]
            if typed:
                assertions.append(f"sizeof(std::remove_pointer_t<{theirs}>) == {ctypes.sizeof(ours._type_)}")
    check(assertions)


def test_no_name_is_one_that_the_header_replaces():
    guards = "".join(f"#ifdef {name}\n#error {name}\n#endif\n" for name in SIGNATURES.keys() - {"cuEventElapsedTime"})
    gxx("-fsyntax-only", "-x", "c++", "-", source="#include <cuda.h>\n" + guards)


def test_every_constant_is_that_of_the_header():
    check(f"CU_{name} == {value}" for name, value in Constant.__members__.items())
    check(f"CUDA_ERROR_{name} == {value}" for name, value in Status.__members__.items())
    streams = {"LEGACY": declarations.LEGACY_STREAM, "PER_THREAD": declarations.PER_THREAD_STREAM}
    assertions = [f"CU_STREAM_{name} == {value}" for name, value in streams.items()]
    check([*assertions, f"sizeof(CUtensorMap) == {declarations.TENSOR_MAP_BYTES}"], "#define CUstream int")


def test_the_sticky_errors_are_those_after_which_the_header_asks_for_a_restart():
    header = Path(INCLUDE.removeprefix("-I"), "cuda.h").read_text()
    described = re.findall(r"/\*\*((?:(?!\*/).)*)\*/\s*CUDA_ERROR_\w+\s*=\s*(\d+)", header, re.DOTALL)
    lost = r"terminated and relaunched|must be destroyed|must be terminated"
    assert {int(code) for text, code in described if re.search(lost, " ".join(text.replace("*", "").split()))} == STICKY


def layout(structure, name):
    yield f"sizeof({name}) == {ctypes.sizeof(structure)}"
    for field, *_ in structure._fields_:
        yield f"offsetof({name}, {field}) == {getattr(structure, field).offset}"
        yield f"sizeof({name}::{field}) == {getattr(structure, field).size}"


def test_every_structure_is_laid_out_as_in_the_header():
    check(
        [
            *layout(declarations.LaunchConfig, "CUlaunchConfig"),
            *layout(declarations.LaunchAttribute, "CUlaunchAttribute"),
        ]
    )


def test_dlpacks_declarations_are_those_of_its_header():
    structures = dlpack.DLDevice, dlpack.DLDataType, dlpack.DLTensor, dlpack.DLManagedTensorVersioned
    assertions = [line for structure in structures for line in layout(structure, structure.__name__)]
    assertions += [f"kDL{member.name} == {member.value}" for member in (*dlpack.Code, *dlpack.DeviceType)]
    flags = {"READ_ONLY": dlpack.READ_ONLY, "IS_SUBBYTE_TYPE_PADDED": dlpack.PADDED}
    assertions += [f"DLPACK_FLAG_BITMASK_{name} == {value}" for name, value in flags.items()]
    check(assertions, f'#include "{Path(torch.__file__).parent}/include/ATen/dlpack.h"')


def test_the_limits_of_each_chip_are_those_in_nvidias_traits():
    assertions = []
    for target in (target for target in TARGETS if not target.suffix):
        traits = f"cuda::arch_traits<cuda::arch_id::{target}>()"
        assertions += [
            f"{traits}.max_threads_per_multiprocessor == {target.threads_per_sm}",
            f"{traits}.max_blocks_per_multiprocessor == {target.blocks_per_sm}",
            f"{traits}.max_shared_memory_per_block_optin == {target.max_shared}",
        ]
    check(assertions, "#include <cuda/devices>")


def test_the_comparison_can_fail():
    with pytest.raises(AssertionError, match="static assertion failed"):
        check(["CU_STREAM_NON_BLOCKING == 2"])

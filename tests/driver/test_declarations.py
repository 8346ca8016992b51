"""Our ctypes declarations, held against cuda.h by the C++ compiler."""

import ctypes

from support.native import gxx

from ptxgen.driver.context import Constant
from ptxgen.driver.library import SIGNATURES
from ptxgen.driver.status import Status

PRELUDE = """
#include <cuda.h>
#include <tuple>
template <int I, class... A> auto argument(CUresult (*)(A...)) -> std::tuple_element_t<I, std::tuple<A...>>;
template <class... A> constexpr int arity(CUresult (*)(A...)) { return sizeof...(A); }
"""


def check(assertions):
    source = PRELUDE + "".join(f'static_assert({line}, "");\n' for line in assertions)
    gxx("-std=c++17", "-fsyntax-only", "-x", "c++", "-", source=source)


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
    guards = "".join(f"#ifdef {name}\n#error {name}\n#endif\n" for name in SIGNATURES)
    gxx("-fsyntax-only", "-x", "c++", "-", source="#include <cuda.h>\n" + guards)


def test_every_constant_is_that_of_the_header():
    check([f"CU_{c.name} == {c.value}" for c in Constant] + [f"CUDA_ERROR_{s.name} == {s.value}" for s in Status])

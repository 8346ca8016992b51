"""NVIDIA's conversions as C++ on bits, for the host as an oracle and for the device as a peer."""

WIDE = ("f32", "f16", "bf16")
NARROW = ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "ue8m0")
BITS = {"f32": 32, "f16": 16, "bf16": 16, "e2m1": 4} | dict.fromkeys(("e4m3", "e5m2", "e2m3", "e3m2", "ue8m0"), 8)

PRELUDE = """
#include <cuda_bf16.h>
#include <cuda_fp4.h>
#include <cuda_fp6.h>
#include <cuda_fp8.h>
#include <string.h>
typedef unsigned long long bits;
template <class T> __host__ __device__ inline T as(bits x) { T t; memcpy(&t, &x, sizeof t); return t; }
template <class T> __host__ __device__ inline bits raw(T t) { bits x = 0; memcpy(&x, &t, sizeof t); return x; }
"""

_KINDS = {"e4m3": "fp8", "e5m2": "fp8", "e2m3": "fp6", "e3m2": "fp6", "e2m1": "fp4"}
_ROUNDINGS = {"rp": "cudaRoundPosInf", "rz": "cudaRoundZero"}

# For one element and for two: the C++ type, and its name in the headers' functions.
_TYPES = {
    "f32": (("float", "float"), ("float2", "float2")),
    "f16": (("__half_raw", "halfraw"), ("__half2_raw", "halfraw2")),
    "bf16": (("__nv_bfloat16_raw", "bfloat16raw"), ("__nv_bfloat162_raw", "bfloat16raw2")),
}
_BETWEEN_WIDE = {
    ("f32", "f16"): ("__float2half_rn(as<float>({}))", "__float22half2_rn(as<float2>({}))"),
    ("f32", "bf16"): ("__float2bfloat16_rn(as<float>({}))", "__float22bfloat162_rn(as<float2>({}))"),
    ("f16", "f32"): ("__half2float(as<__half>({}))", "__half22float2(as<__half2>({}))"),
    ("bf16", "f32"): ("__bfloat162float(as<__nv_bfloat16>({}))", "__bfloat1622float2(as<__nv_bfloat162>({}))"),
}


def expression(source: str, to: str, lanes: int, x: str, rounding: str = "rp") -> str:
    """One element or two, by the most direct functions that the headers have."""
    x2 = "x2" * (lanes == 2)
    if (source, to) in _BETWEEN_WIDE:
        return f"raw({_BETWEEN_WIDE[source, to][lanes - 1].format(x)})"
    if source in WIDE and to in _KINDS:
        type_, name = _TYPES[source][lanes - 1]
        options = (
            f"__NV_SATFINITE, __NV_{to.upper()}" if _KINDS[to] == "fp8" else f"__NV_{to.upper()}, cudaRoundNearest"
        )
        return f"raw(__nv_cvt_{name}_to_{_KINDS[to]}{x2}(as<{type_}>({x}), {options}))"
    if source in ("f32", "bf16") and to == "ue8m0":
        type_, name = _TYPES[source][lanes - 1]
        function = f"__nv_cvt_{name.replace('raw2', '2raw')}_to_e8m0{x2}"
        return f"raw({function}(as<{type_}>({x}), __NV_SATFINITE, {_ROUNDINGS[rounding]}))"
    brain = f"bf16{'2' * (lanes == 2)}raw"
    if source in _KINDS and to in ("f16", "bf16"):
        name = brain if to == "bf16" else _TYPES[to][lanes - 1][1]
        return f"raw(__nv_cvt_{_KINDS[source]}{x2}_to_{name}({x}, __NV_{source.upper()}))"
    if (source, to) == ("ue8m0", "bf16"):
        return f"raw(__nv_cvt_e8m0{x2}_to_{brain}({x}))"
    step = "f32" if source in WIDE else "bf16" if source == "ue8m0" else "f16"
    return expression(step, to, lanes, expression(source, step, lanes, x), rounding)

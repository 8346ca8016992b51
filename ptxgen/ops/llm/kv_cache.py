"""A cache of keys and values as the caller gives it, contiguous or paged, and as the attention kernels take it."""

import math
import numbers
import struct
from typing import Any, NamedTuple

from ptxgen.errors import InputError
from ptxgen.formats.dtypes import as_dtype, dtype_title
from ptxgen.formats.schemes import get_scheme
from ptxgen.kernels.attention.options import SCALE_GROUP, require_head
from ptxgen.kernels.llm.limits import require_number
from ptxgen.ops import tracing
from ptxgen.ops.call import Call, Given
from ptxgen.ops.strided import strided
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.runtime import foreign
from ptxgen.runtime.array import Array

F32 = as_dtype("f32")
_FP8 = {as_dtype(name): name for name in ("e4m3", "e5m2")}
_SCHEMES = {("e4m3", (None, None), "f32"), ("e5m2", (None, None), "f32"), ("e2m1", (1, SCALE_GROUP), "ue4m3")}


class Stored(NamedTuple):
    """Keys, or values: their codes, NVFP4's block scales, and the scale of the whole tensor."""

    codes: Any
    blocks: Any = None
    scale: Any = None

    @classmethod
    def of(cls, name: str, cache: Any, scale: Any = None, *, changed: bool = False) -> "Stored":
        """From an array, a pair of NVFP4's codes and block scales, or a quantised tensor."""
        if isinstance(cache, tuple) and len(cache) == 2:
            return cls(cache[0], cache[1], scale)
        if not isinstance(cache, QuantizedTensor):
            return cls(cache, None, scale)
        is_nvfp4, is_plain = _kind_of(name, cache._scheme)
        if scale is not None or cache._scale_stride:
            raise InputError(f"{name} is a quantised tensor, whose own scale serves all of it; give no other.")
        if changed and not is_plain:
            raise InputError(f'{name} is changed in place, so its scales must be plain; use with_layout("plain").')
        codes, *scales = (cache if is_plain else cache.with_layout("plain"))._buffers
        blocks, scale = (scales.pop(0) if is_nvfp4 else None), scales[0] if scales else None
        if scale is not None:
            scale = scale.view(F32, ()) if isinstance(scale, Array) else scale.reshape(-1)[0]
        return cls(codes, blocks, scale)

    def traced(self, like: Any) -> "Stored":
        """As an operator takes it, with a number as a tensor."""
        if not isinstance(self.scale, int | float):
            return self
        return Stored(self.codes, self.blocks, like.new_full((), self.scale, dtype=tracing.torch_dtype("f32")))


@tracing.at_trace_time
def _kind_of(name: str, text: str) -> tuple[bool, bool]:
    """Whether a scheme is NVFP4 rather than fp8, and whether its scales are in the plain layout."""
    scheme = get_scheme(text)
    if (scheme.value, scheme.granularity, scheme.scale) not in _SCHEMES or scheme.store == "u32":
        raise InputError(f"A quantised {name} is in NVFP4, or in fp8 with one f32 scale; not in {scheme}.")
    return scheme.value == "e2m1", scheme.layout == "plain"


def _scale_buffer(call: Call, name: str, scale: Any) -> Any:
    if isinstance(scale, numbers.Real):
        (bits,) = struct.unpack("I", struct.pack("f", require_number(name, scale, 2.0**-100, 2.0**100)))
        return call.filled((1,), F32, bits)
    if (given := call.given(name, scale)).dtype != F32 or math.prod(given.shape) != 1:
        raise InputError(f"{name} must be a number or one float32, not {given.shape} of {given.dtype}.")
    return given.buffers()[0]


class KvCache:
    """The checked arrays of a cache, for queries of `head` elements in the dtype of the call's first array.

    `outer` is its batch or its pages, and `rows` the capacity or the page size.
    """

    def __init__(self, call: Call, keys: Stored, values: Stored, head: int, *, paged: bool) -> None:
        self._call, self._paged, self._scales = call, paged, {"k_scale": keys.scale, "v_scale": values.scale}
        names = ("k_pages", "v_pages") if paged else ("k_cache", "v_cache")
        axes = ("pages", "page_size", "kv_heads") if paged else ("batch", "kv_heads", "capacity")
        codes = call.given(names[0], keys.codes)
        *leading, _ = codes.with_axes(*axes, "head")
        self.outer, self.rows, self.kv_heads = leading if paged else (leading[0], leading[2], leading[1])
        if (keys.blocks is None) != (values.blocks is None):
            raise InputError(f"{names[0]} and {names[1]} are of one type; give block scales with both, or neither.")
        self.kind = "nvfp4" if keys.blocks is not None else _FP8.get(codes.dtype, "same")
        if self.kind == "same" and codes.dtype.itemsize == 1:
            raise InputError(
                f"{names[0]} holds {dtype_title(codes.dtype)}. View fp8 as its own dtype, and give NVFP4 as a pair "
                "of its codes and its block scales."
            )
        if self.kind == "same" and (keys.scale is not None or values.scale is not None):
            raise InputError(f"k_scale and v_scale are for a cache in fp8 or NVFP4, not for one of {codes.dtype}.")
        if self.kind == "nvfp4" and codes.dtype.itemsize != 1:
            raise InputError(f"The codes of NVFP4 are two to a byte, not {codes.dtype}; view {names[0]} as uint8.")
        shape = *leading, require_head(head) // (2 if self.kind == "nvfp4" else 1)
        codes.require(shape, call.first.dtype if self.kind == "same" else codes.dtype)
        self._planes = {"k_cache": codes, "v_cache": call.given(names[1], values.codes).require(shape, codes.dtype)}
        for plane, name, stored in zip(("k_blocks", "v_blocks"), names, (keys, values), strict=True):
            if stored.blocks is not None:
                given = call.given(f"The block scales of {name}", stored.blocks)
                dtype = given.dtype if given.dtype == as_dtype("u8") else as_dtype("e4m3")
                self._planes[plane] = given.require((*leading, head // SCALE_GROUP), dtype)
        for given in self._planes.values() if paged else ():
            _require_contiguous_rows(given)

    def arguments(self, *, changed: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        """Within the call, return the kernel's arguments for the cache, and its fields of `Options`."""
        call, named, aligns = self._call, dict[str, Any](), []
        axes, wide = (("page", "token", "head"), (2,)) if self._paged else (("batch", "head", "token"), (0, 1))
        for plane, given in self._planes.items():
            found = strided(call, given, align=given.dtype.itemsize, wide=wide, changed=changed)
            named |= {f"{plane}_{axis}_stride": stride for axis, stride in zip(axes, found.strides, strict=True)}
            named |= {plane: found.span} | ({f"{plane[0]}_map": found.array} if plane.endswith("cache") else {})
            aligns.append(found.align)
        named |= {name: _scale_buffer(call, name, scale) for name, scale in self._scales.items() if scale is not None}
        fields = {"kv_heads": self.kv_heads, "cache": self.kind, "page_size": self.rows * self._paged}
        fields |= {"align": min(aligns[:2]), "scale_align": min(aligns[2:], default=1)}
        return named | {"pages": self.outer}, fields


def _require_contiguous_rows(given: Given) -> None:
    """Pages are not copied whole for the sake of a few."""
    if isinstance(value := given.value, Array) or (foreign.is_torch(value) and value.stride(-1) == 1):
        return
    if foreign.view_of(value, foreign.UNORDERED).steps[-1] != given.dtype.itemsize:
        raise InputError(f"The last axis of {given.name} must be contiguous; only the others may have any stride.")

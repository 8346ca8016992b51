"""Converting between the names that ptxgen, NumPy, torch, DLPack and safetensors have for a type.

The argument `what` is an element type, a scheme, a PTX type, a dtype of NumPy or torch, or the name of one.
"""

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ptxgen.errors import InputError, unknown
from ptxgen.formats.elements import ELEMENTS, NAMES, Element, Names
from ptxgen.formats.schemes import SCHEMES, VALUES, Scheme, get_scheme
from ptxgen.isa.types import TYPES, Type

if TYPE_CHECKING:
    import numpy as np

_BY_NUMPY = {names.numpy: name for name, names in NAMES.items()}


def _resolve(what: Any) -> Element | Scheme:
    if isinstance(what, Element | Scheme):
        return what
    if isinstance(what, str) or (isinstance(what, type) and what in TYPES.values()):
        name = str(what).lower()
        if name in ELEMENTS or name in _BY_NUMPY:
            return ELEMENTS[_BY_NUMPY.get(name, name)]
        if name.partition(",")[0] in (*SCHEMES, *VALUES):
            return get_scheme(name)
        raise unknown("element type or scheme", str(what), [*ELEMENTS, *SCHEMES])
    from ptxgen.formats.dtypes import as_dtype, dtype_title

    name = dtype_title(as_dtype(what)) if what is not None else "None"
    if _BY_NUMPY.get(name, name) not in ELEMENTS:
        raise InputError(f"{name} is no element type of a GPU; those are {', '.join(ELEMENTS)}.")
    return ELEMENTS[_BY_NUMPY.get(name, name)]


def element_type(what: Any) -> Element:
    """Return the type of one value, such as e2m1 for the scheme "nvfp4" and for the packed type e2m1x2."""
    found = _resolve(what)
    if isinstance(found, Scheme):
        return found.values.element
    return ELEMENTS[str(found.ptx.element)] if found.lanes > 1 else found


def storage_type(what: Any) -> Element:
    """Return the type that memory holds, such as e2m1x2 for "nvfp4", f32 for flex32 and u32 for "int4"."""
    found = _resolve(what)
    return found.storage if isinstance(found, Scheme) else ELEMENTS[found.stored_as]


def ptx_type(what: Any) -> Type:
    """Return the PTX type `T` that a kernel's `Ptr[T]` to such data has."""
    found = _resolve(what)
    return (found.storage if isinstance(found, Scheme) else found).ptx


def _names(what: Any) -> Names:
    return NAMES[storage_type(what).name]


def _lacking(library: str, what: Any) -> InputError:
    stored = storage_type(what)
    way_out = 'store="pairs" or store="u32"' if stored.name == "e2m1" else 'its bytes as u8, or store="u32"'
    return InputError(f"{library} has no type for one {stored} to a byte; use {way_out}.")


def to_numpy(what: Any) -> "np.dtype[Any]":
    """Return the dtype, of NumPy or of ml_dtypes, for the storage type."""
    from ptxgen.formats.dtypes import as_dtype

    return as_dtype(_names(what).numpy)


def to_torch(what: Any) -> Any:
    """Return torch's dtype for the storage type, or raise `InputError` if torch has none."""
    if not _names(what).in_torch:
        raise _lacking("torch", what)
    try:
        import torch
    except ImportError:
        raise InputError("to_torch needs PyTorch; install it.") from None
    return getattr(torch, _names(what).numpy)


def to_dlpack(what: Any) -> tuple[int, int, int]:
    """Return DLPack's code, bits and lanes for the storage type. A single value under 8 bits is padded to a byte."""
    code, bits, lanes = _names(what).dlpack
    return int(code), bits, lanes


def to_safetensors(what: Any) -> str:
    """Return safetensors' name for the storage type, such as "BF16", or raise `InputError` if it has none."""
    if (name := _names(what).safetensors) is None:
        raise _lacking("safetensors", what)
    return name


def _from(library: str, key: object, known: dict[Any, str]) -> Element:
    if key not in list(known):
        raise unknown(f"{library} type", key, known)
    return ELEMENTS[known[key]]


def from_dlpack(code: int, bits: int, lanes: int = 1) -> Element:
    """Return the element type for DLPack's code, bits and lanes."""
    return _from("DLPack", (code, bits, lanes), {to_dlpack(name): name for name in NAMES})


def from_safetensors(name: str) -> Element:
    """Return the element type for a safetensors dtype, such as "F8_E4M3"."""
    return _from("safetensors", name, {names.safetensors: each for each, names in NAMES.items() if names.safetensors})


def span_of(size: int, offset: int, itemsize: int, shape: int | Sequence[int] | None) -> tuple[int, ...]:
    """Check a view at a byte offset into `size` bytes, and return its shape: by default, all that is left."""
    try:
        offset, given = operator.index(offset), (size - offset) // itemsize if shape is None else shape
        sizes = tuple(map(operator.index, given if isinstance(given, Sequence) else [given]))
    except TypeError:
        raise InputError(f"A view takes a whole offset and shape, not {offset!r} and {shape!r}.") from None
    if offset % itemsize:
        raise InputError(f"An offset of {offset} bytes is misaligned; make it a multiple of {itemsize}.")
    if offset < 0 or min(sizes, default=0) < 0 or offset + math.prod(sizes) * itemsize > size:
        raise InputError(
            f"A view of {sizes} elements of {itemsize} bytes at {offset} lies outside the {size} there are."
        )
    return sizes


def view_at(buffer: Any, offset: int, what: Any, shape: int | Sequence[int] | None = None) -> Any:
    """Return a NumPy array of the type `what` over a contiguous host buffer, from byte `offset` on, without a copy.

    Without a `shape`, it is flat and runs to the end of the buffer.
    """
    import numpy as np

    dtype = to_numpy(what)
    try:
        if isinstance(buffer, np.ndarray) and not buffer.flags.c_contiguous:
            raise ValueError("it is not contiguous")
        data = buffer.reshape(-1).view(np.uint8) if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise InputError(f"view_at takes contiguous bytes or a NumPy array: {error}.") from None
    sizes = span_of(len(data), offset, dtype.itemsize, shape)
    return data[offset : offset + math.prod(sizes) * dtype.itemsize].view(dtype).reshape(sizes)

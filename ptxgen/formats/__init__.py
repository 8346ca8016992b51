"""Element types, quantisation schemes, and their names in other libraries."""

from ptxgen.formats.convert import (
    element_type,
    from_dlpack,
    from_safetensors,
    ptx_type,
    storage_type,
    to_dlpack,
    to_numpy,
    to_safetensors,
    to_torch,
    view_at,
)
from ptxgen.formats.elements import ELEMENTS, Element
from ptxgen.formats.schemes import SCHEMES, Scheme, get_scheme

__all__ = [
    "ELEMENTS",
    "SCHEMES",
    "Element",
    "Scheme",
    "element_type",
    "from_dlpack",
    "from_safetensors",
    "get_scheme",
    "ptx_type",
    "storage_type",
    "to_dlpack",
    "to_numpy",
    "to_safetensors",
    "to_torch",
    "view_at",
]

"""Taking the caller's arrays, and giving results of the same kind. torch is never imported from here."""

import sys
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from ptxgen.errors import InputError
from ptxgen.formats.elements import as_dtype


@frozen
class Host:
    """Where an input came from: NumPy, or a device of torch."""

    torch_device: Any = None

    def give(self, array: NDArray[Any]) -> Any:
        if self.torch_device is None:
            return array
        torch = sys.modules["torch"]
        words = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return words.view(getattr(torch, array.dtype.name)).to(self.torch_device)


def take(values: object) -> tuple[NDArray[Any], Host]:
    torch = sys.modules.get("torch")
    try:
        if torch is None or not isinstance(values, torch.Tensor):
            return np.asarray(values), Host()
        dtype = as_dtype(dtype_name(values.dtype))
        words = values.detach().resolve_neg().cpu().view(getattr(torch, f"int{8 * min(dtype.itemsize, 8)}"))
        return words.numpy().view(dtype), Host(values.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Pass a dense NumPy array or torch tensor; this cannot be read as one: {error}") from None


def dtype_name(dtype: Any) -> Any:
    """A torch dtype by its name; any other unchanged."""
    return str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype

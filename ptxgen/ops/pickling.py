"""A quantised tensor's buffers as values that outlive the process, and back."""

import sys
from typing import Any

import numpy as np

from ptxgen.errors import NoGpuError
from ptxgen.formats.dtypes import as_dtype
from ptxgen.ops.homes import IN_NUMPY, IN_TORCH, ON_DEVICE, OnDevice, OnHost
from ptxgen.runtime.device import Device
from ptxgen.runtime.select import get_device


def saved(buffers: tuple[Any, ...], home: OnDevice, device: Device) -> dict[str, Any]:
    """Return each buffer as a dtype's name, a shape and bytes. torch's stay tensors, so `map_location` applies."""
    if home is IN_TORCH:
        uint8 = sys.modules["torch"].uint8
        stored = [(str(x.dtype), tuple(x.shape), x.reshape(-1).view(uint8)) for x in buffers]
    else:
        stored = [(x.dtype.name, x.shape, x.numpy().tobytes()) for x in buffers]
    kind = "torch" if home is IN_TORCH else "array" if home is ON_DEVICE else "numpy" if home is IN_NUMPY else "copied"
    returns_to = str(home.torch_device) if isinstance(home, OnHost) else None
    return {"buffers": stored, "kind": kind, "device": device.name, "torch_device": returns_to}


def restored(state: dict[str, Any]) -> tuple[tuple[Any, ...], OnDevice, Device | str | None]:
    """Return the buffers, their array kind and their device. The default device stands in for an absent GPU."""
    kind, name, stored = state["kind"], state["device"], state["buffers"]
    if kind in ("torch", "copied"):
        import torch
    if kind == "torch":
        tensors = tuple(
            x.view(getattr(torch, dtype.removeprefix("torch."))).reshape(shape) for dtype, shape, x in stored
        )
        return tensors, IN_TORCH, name if tensors[0].is_cpu and name.startswith("sim") else None
    try:
        device = get_device(name)
    except NoGpuError:
        device = get_device()
    arrays = tuple(device.array(np.frombuffer(x, as_dtype(dtype)).reshape(shape)) for dtype, shape, x in stored)
    home = (
        OnHost(torch.device(state["torch_device"])) if kind == "copied" else IN_NUMPY if kind == "numpy" else ON_DEVICE
    )
    return arrays, home, device

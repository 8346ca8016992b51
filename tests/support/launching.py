"""Launching a kernel on host arrays."""

from typing import NamedTuple

import numpy as np


class Empty(NamedTuple):
    shape: object
    dtype: object


def launch(device, function, *arguments, **shape):
    """Gives the first argument's contents afterwards."""

    def on_device(value):
        if isinstance(value, Empty):
            return device.empty(*value)
        return device.array(value) if isinstance(value, np.ndarray) else value

    values = list(map(on_device, arguments))
    function.launch(*values, **shape)
    return values[0].numpy()

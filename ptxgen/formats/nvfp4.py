"""NVFP4: e2m1 values, two to a byte; an e4m3 scale for each group of them; one f32 scale for the tensor.

`docs/nvfp4.md` gives the recipe that uses these numbers.
"""

GROUP = 16
GROUP_BYTES = GROUP // 2

LARGEST_VALUE = 6.0
LARGEST_SCALE = 448.0
SMALLEST_SCALE = 2.0**-6
"""The smallest normal e4m3."""

SMALLEST_TENSOR_SCALE = 2.0**-121
"""Keeps `1 / tensor scale / scale` finite in f32."""

"""Comparing a buffer with what was expected of it."""

from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray


@frozen(eq=False)
class Expectation:
    name: str
    values: NDArray[Any]
    rtol: float = 0
    atol: float = 0

    def difference(self, actual: NDArray[Any]) -> str | None:
        """Return a description of how `actual` differs from the expected values, or None if it matches.

        NaN equals NaN, and integers with no tolerance are compared exactly.
        """
        expected = self.values
        if actual.dtype.kind in "biu" and expected.dtype.kind in "biu" and not (self.rtol or self.atol):
            wrong = actual != expected
        else:
            wide = np.complex128 if "c" in (actual.dtype.kind, expected.dtype.kind) else np.float64
            with np.errstate(all="ignore"):
                wrong = ~np.isclose(actual.astype(wide), expected.astype(wide), self.rtol, self.atol, equal_nan=True)
        if not wrong.any():
            return None
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        return (
            f"{wrong.sum()} of {wrong.size} values differ from {self.name}; "
            f"the first, at {[int(i) for i in first]}, is {actual[first]} and should be {expected[first]}."
        )

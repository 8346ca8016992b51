"""The bit layouts of the float formats."""

from typing import NamedTuple

from ptxgen.isa.types import Type, bf16, e2m1, e2m3, e3m2, e4m3, e5m2, f16, f32


class Format(NamedTuple):
    exponent: int
    mantissa: int
    largest_code: int
    """The code of the largest finite value."""

    @property
    def bias(self) -> int:
        return (1 << (self.exponent - 1)) - 1

    @property
    def magnitude_bits(self) -> int:
        return self.exponent + self.mantissa

    @property
    def has_nan(self) -> bool:
        return self.largest_code < (1 << self.magnitude_bits) - 1

    def value(self, code: int) -> float:
        """Return the value of a code that has no sign bit, reading infinities and NaNs as if they were finite."""
        exponent, fraction = divmod(code, 1 << self.mantissa)
        return (fraction / (1 << self.mantissa) + (exponent > 0)) * 2.0 ** (max(exponent, 1) - self.bias)

    @property
    def largest(self) -> float:
        return self.value(self.largest_code)


FORMATS: dict[Type, Format] = {
    f32: Format(8, 23, 0x7F7FFFFF),
    f16: Format(5, 10, 0x7BFF),
    bf16: Format(8, 7, 0x7F7F),
    e4m3: Format(4, 3, 0x7E),
    e5m2: Format(5, 2, 0x7B),
    e2m3: Format(2, 3, 0x1F),
    e3m2: Format(3, 2, 0x1F),
    e2m1: Format(2, 1, 0x7),
}

"""Swizzles, which spread the rows of a tile over the banks of shared memory."""

from attrs import frozen

from ptxgen.errors import InputError
from ptxgen.layout.layout import Index


@frozen
class Swizzle:
    """XORs the `bits` bits that start at bit `base + shift` into those that start at bit `base`."""

    bits: int
    base: int
    shift: int

    def __attrs_post_init__(self) -> None:
        if min(self.bits, self.base) < 0 or self.shift < self.bits:
            raise InputError(f"{self} needs bits and base of 0 or more, and a shift of at least bits.")

    def __call__(self, offset: Index) -> Index:
        return offset ^ ((offset >> self.shift) & (((1 << self.bits) - 1) << self.base))

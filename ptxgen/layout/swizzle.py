"""Swizzles, which spread the rows of a tile over the banks of shared memory."""

from attrs import frozen

from ptxgen.errors import InputError
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import Index, Nested, is_static
from ptxgen.signatures import checked


@frozen(repr=False)
class Swizzle:
    """A permutation of offsets, which XORs the `bits` bits from bit `base + shift` into those from bit `base`."""

    bits: int
    base: int
    shift: int

    def __attrs_post_init__(self) -> None:
        whole = all(map(is_static, (self.bits, self.base, self.shift)))
        if not whole or min(self.bits, self.base) < 0 or self.shift < self.bits:
            raise InputError(f"{self} needs whole bits and base of 0 or more, and a shift of at least bits.")

    @property
    def period(self) -> int:
        """The distance after which the pattern repeats: adding a multiple of it commutes with the swizzle."""
        return 1 << (self.base + self.shift + self.bits) if self.bits else 1

    @checked(InputError)
    def __call__(self, offset: Index) -> Index:
        return offset ^ ((offset >> self.shift) & (((1 << self.bits) - 1) << self.base)) if self.bits else offset

    def __repr__(self) -> str:
        return f"Swizzle({self.bits}, {self.base}, {self.shift})"


NO_SWIZZLE = Swizzle(0, 0, 0)


@frozen(repr=False)
class SwizzledLayout:
    """A layout whose offsets then pass through a swizzle. It is called as a `Layout` is."""

    swizzle: Swizzle
    layout: Layout

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.swizzle, Swizzle) or not isinstance(self.layout, Layout):
            raise InputError(f"A swizzled layout is a Swizzle and a Layout, not {self.swizzle!r} and {self.layout!r}.")

    @property
    def shape(self) -> Nested:
        return self.layout.shape

    @property
    def size(self) -> Index:
        return self.layout.size

    def __call__(self, *coordinate: Nested) -> Index:
        return self.swizzle(self.layout(*coordinate))

    def __repr__(self) -> str:
        return f"{self.swizzle} o {self.layout}"

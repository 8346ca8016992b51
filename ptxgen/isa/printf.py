"""The format strings of `vprintf`. Its arguments lie in a buffer, each aligned to its size."""

import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_ARGUMENTS = 32

_CONVERSION = re.compile(r"%%|%([-+ #0]*\d{0,4}(?:\.\d{0,4})?)(hh|h|ll|l|z)?([cdiouxXpseEfFgGaA])")


class Conversion(NamedTuple):
    style: str
    """Its flags, width and precision."""
    length: str
    letter: str

    @property
    def is_float(self) -> bool:
        return self.letter in "eEfFgGaA"

    @property
    def size(self) -> int:
        return 8 if self.is_float or self.letter in "ps" or self.length in ("l", "ll", "z") else 4

    @property
    def shown_size(self) -> int:
        return self.size if self.size == 8 else {"hh": 1, "h": 2}.get(self.length, 4)

    def __str__(self) -> str:
        return f"%{self.style}{self.length}{self.letter}"


def has_stray_percent(text: str) -> bool:
    return "%" in _CONVERSION.sub("", text)


def pieces(text: str) -> Iterator[str | Conversion]:
    position = 0
    for found in _CONVERSION.finditer(text):
        yield text[position : found.start()]
        yield Conversion(*found.groups("")) if found[3] else "%"
        position = found.end()
    yield text[position:]

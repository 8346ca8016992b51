"""PTX text as a stream of tokens."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ptxgen.errors import InputError, ParseError
from ptxgen.ir.nodes import Float

_TOKEN = re.compile(
    r"""
      (?P<skip>[ \t\f\v\n]+|//[^\n]*|/\*.*?\*/|\#[ \t]*(?:line[ \t]+)?\d[^\n]*)
    | (?P<unclosed>/\*)
    | (?P<float>0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}|\d+\.\d*(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)
    | (?P<int>(?:0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?)
    | (?P<directive>\.[A-Za-z_]\w*(?:::\w+)*)
    | (?P<name>(?:[A-Za-z_$]|%(?=[\w$]))[\w$]*(?:(?:\.|::)[\w$]+)*)
    | (?P<string>"[^"\n]*")
    | (?P<mark><<|>>|[<>=!]=|&&|\|\||[-+*/%~&^?{}()\[\]<>,;:@!|=])
    | (?P<stray>.)
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_BINARY = "\0\x7f\ufffd"
"""The characters that give away a binary file; decoding turns a byte that is not UTF-8 into the last."""


class Token(NamedTuple):
    kind: str
    text: str
    line: int
    start: int


class Tokens:
    """A cursor over the tokens of a text. `next` is the first token that has not been taken yet."""

    def __init__(self, text: str, source: str) -> None:
        self.text = text
        self.source = source
        self._stream = self._scan()
        self.next = self.last = next(self._stream)

    def _scan(self) -> Iterator[Token]:
        line = 1
        for match in _TOKEN.finditer(self.text):
            kind, text = str(match.lastgroup), match[0]
            if kind == "skip":
                line += text.count("\n")
            elif kind == "unclosed":
                raise self.error("This comment is never closed with */.", line)
            elif kind == "stray" and text in _BINARY:
                raise InputError("This is not text; save the PTX as UTF-8.", f"{self.source}:{line}:")
            elif kind == "stray":
                raise self.error(f"The character {text!r} cannot appear in PTX.", line)
            else:
                yield Token(kind, text, line, match.start())
        while True:
            yield Token("end", "", line, len(self.text))

    def error(self, message: str, line: int | None = None) -> ParseError:
        return ParseError(message, f"{self.source}:{line or self.next.line}:")

    def expected(self, what: str) -> ParseError:
        found = "the end of the file" if self.next.kind == "end" else repr(self.next.text[:60])
        return self.error(f"Expected {what}, found {found}.")

    def take(self) -> Token:
        if self.next.kind == "end":
            raise self.error("The file ends in the middle of a statement; it may be truncated.")
        self.last, self.next = self.next, next(self._stream)
        return self.last

    def accept(self, text: str) -> bool:
        return self.next.text == text and bool(self.take())

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.expected(repr(text))

    def of_kind(self, kind: str, what: str) -> str:
        if self.next.kind != kind:
            raise self.expected(what)
        return self.take().text

    def name(self) -> str:
        return self.of_kind("name", "a name")

    def integer(self) -> int:
        digits = self.of_kind("int", "an integer").removesuffix("U")
        try:
            value = int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
        except ValueError:
            value = -1
        if not 0 <= value < 1 << 64:
            raise self.error(f"{digits[:30]} is not a 64-bit integer (a leading 0 means octal).", self.last.line)
        return value

    def float_(self, negative: bool) -> Float:
        text = self.take().text.lower()
        if text[:2] in ("0f", "0d"):
            bits, width = int(text[2:], 16), 32 if text[1] == "f" else 64
        else:
            bits, width = int.from_bytes(struct.pack("<d", float(text)), "little"), 64
        return Float(bits ^ (negative << (width - 1)), width)

    def since(self, first: Token) -> str:
        """Return the text from the token `first` to the last token taken."""
        return self.text[first.start : self.last.start + len(self.last.text)]

"""The keyword-only parameters of a kernel function, which specialise it while it is built."""

import inspect
import math
from typing import Any, Literal, get_args, get_origin

from attrs import frozen

from ptxgen.errors import BuildError, InputError, unknown
from ptxgen.ir.program import ParamValue

_WORDS = {"true": True, "false": False, "1": True, "0": False}
_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


@frozen
class Param:
    """One keyword-only parameter: the Python types that it takes, its choices if it has any, and its default."""

    name: str
    kinds: tuple[type, ...]
    choices: tuple[ParamValue, ...]
    default: ParamValue | None

    @classmethod
    def of(cls, parameter: inspect.Parameter, annotation: Any) -> "Param":
        default = None if parameter.default is parameter.empty else parameter.default
        choices = get_args(annotation) if get_origin(annotation) is Literal else ()
        kinds = tuple(dict.fromkeys(map(type, choices))) or (annotation or type(default),)
        if not all(kind in _DESCRIPTIONS for kind in kinds):
            raise BuildError(f"Annotate the parameter {parameter.name} as bool, int, float, str or a Literal of them.")
        return cls(parameter.name, kinds, choices, default)

    def check(self, value: Any) -> ParamValue:
        value = value.item() if hasattr(value, "item") else value  # A NumPy scalar.
        if type(value) is int and self.kinds == (float,):
            value = float(value)
        if self.choices and (type(value) not in self.kinds or value not in self.choices):
            raise unknown(f"value of {self.name}", value, self.choices)
        if type(value) not in self.kinds or (isinstance(value, float) and math.isnan(value)):
            raise InputError(f"The parameter {self.name} must be {_DESCRIPTIONS[self.kinds[0]]}, not {value!r}.")
        return value

    def parse(self, text: str) -> ParamValue:
        """Return the value that a command line means by `text`."""
        for kind in self.kinds:
            try:
                value = _WORDS[text.lower()] if kind is bool else kind(text)
            except (KeyError, ValueError):
                continue
            if not self.choices or value in self.choices:
                return self.check(value)
        return self.check(text)

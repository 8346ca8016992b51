"""Checking what a JSON or TOML file holds, with errors that name the file and the key."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ptxgen.errors import InputError, unknown
from ptxgen.files import read_text

_KINDS = {
    str: "a string",
    list: "a list",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    dict: "a table of keys and values",
}


@contextmanager
def reading(path: Path, what: str, parse: Callable[[str], object] = json.loads) -> Iterator[Any]:
    """Parse a file and yield its document. Any `InputError` raised meanwhile gets the file's name.

    `what` names the kind of file in errors, such as "a JSON case file".
    """
    text = read_text(path)
    try:
        try:
            document = parse(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"This is not {what}: {error}.") from None
        yield document
    except InputError as error:
        error.where = error.where or f"{path}:"
        raise


def record(value: object, what: str, keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{what} must be a JSON object or a TOML table, with keys among: {', '.join(keys)}.")
    for key in value:
        if key not in keys:
            raise unknown("key", key, keys)
    return value


def field(fields: dict[str, Any], key: str, kinds: type | tuple[type, ...], default: object = ...) -> Any:
    """Return the value of `key`, which must be one of `kinds`.

    With a default, the key may be absent. With a default of None, it may be null too.
    """
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    if default is not ... and fields.get(key, default) is default:
        return default
    if type(fields.get(key)) not in kinds:
        found = f"not {json.dumps(fields[key], default=str)[:60]}" if key in fields else "but it is missing"
        raise InputError(f'"{key}" must be {_KINDS[kinds[0]]}, {found}.')
    return fields[key]

"""Rendering a chat template as `transformers` does, within limits.

A template is a program by the model's author. Jinja's sandbox keeps it from Python's objects, but not from looping or
from filling the memory, which one expression can do. So it runs in a child process that has limits. That process runs
this file as a script, and serves one JSON line after another until its parent ends.
"""

import atexit
import dataclasses
import faulthandler
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

SECONDS, MEBIBYTES = 3, 512
SPARE_CHARACTERS, GROWTH = 2**20, 4
"""The text may be `GROWTH` times as long as the template and its variables, and `SPARE_CHARACTERS` more."""


class Failure(Exception):
    """Its message goes on from "The model's chat template"."""


class _Child:
    def __init__(self) -> None:
        self._lock, self._parent = threading.Lock(), os.getpid()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes) -> bytes:
        """Return the child's reply, or nothing if it died, as it does when its time is up."""
        if self._parent != os.getpid():  # After a fork, the pipes are the parent's.
            self.__init__()  # type: ignore[misc]
        with self._lock:
            reply = b""
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                assert self._process and self._process.stdin and self._process.stdout  # noqa: PT018
                self._process.stdin.write(request + b"\n")
                self._process.stdin.flush()
                reply = self._process.stdout.readline()
            except OSError as error:
                raise Failure(f"could not be given a process to run in: {error}.") from None
            finally:
                if not reply:
                    self.stop()
            return reply

    def _start(self) -> None:
        self.stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        assert self._process.stdout
        if not self._process.stdout.readline():
            raise OSError(f"{sys.executable} did not start, or could not import jinja2")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process and self._parent == os.getpid():
            with suppress(OSError), process:
                process.kill()


_CHILD = _Child()
atexit.register(_CHILD.stop)


def _plain(value: Any) -> Any:
    """Return what a template sees of an object that JSON lacks: its fields, its number, or else its type's name."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return value.item() if getattr(value, "shape", None) == () else f"<{type(value).__name__}>"


def render(template: str, variables: Mapping[str, Any]) -> str:
    """Return the template's text, or raise `Failure`."""
    try:
        request = json.dumps([template, variables], default=_plain).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise Failure(f"takes messages of text, numbers, lists and dictionaries: {error}.") from None
    if not (reply := _CHILD.ask(request)):
        raise Failure(f"ran past the limit of {SECONDS} seconds. Raw text does without it.")
    text, failure = json.loads(reply)
    if failure:
        raise Failure(failure)
    return text


@lru_cache(maxsize=16)
def _compiled(template: str) -> Any:
    from jinja2.ext import Extension, loopcontrols
    from jinja2.nodes import Scope
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """The tag marks the assistant's text for training. Its body is rendered as it is."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def refuse(message: object) -> NoReturn:
        raise Failure(f"refuses this conversation: {message!s:.2000}")

    def tojson(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    class Dict:
        """`dict(...)` and `dict.fromkeys`, without the class itself."""

        __call__: Any = staticmethod(dict)
        fromkeys: Any = staticmethod(dict.fromkeys)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
    jinja.filters["tojson"] = tojson
    functions = {"raise_exception": refuse, "strftime_now": lambda format: datetime.now().strftime(format)}
    return jinja.from_string(template, {**functions, "dict": Dict()})


def _answer(request: bytes) -> tuple[str, str]:
    """Return the text, and what went wrong. One of the two is empty."""
    pieces, length, most = [], 0, SPARE_CHARACTERS + GROWTH * len(request)
    try:
        template, variables = json.loads(request)
        for piece in _compiled(template).generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > most:
                return "", f"wrote past the limit of {most:,} characters. Raw text does without it."
    except Failure as error:
        return "", str(error)
    except MemoryError:
        return "", f"grew past the limit of {MEBIBYTES} MiB. Raw text does without it."
    except Exception as error:  # Whatever the template's own expressions raise.
        return "", f"failed: {error!s:.2000}. Raw text does without it."
    return "".join(pieces), ""


def _serve() -> None:
    _compiled("")
    with suppress(ImportError, ValueError, OSError):  # Not every system can limit a process's memory.
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEBIBYTES << 20, MEBIBYTES << 20))
    print("ready", flush=True)
    for request in sys.stdin.buffer:
        faulthandler.dump_traceback_later(SECONDS, exit=True)  # Its thread needs no GIL, so nothing can hold it up.
        reply = json.dumps(_answer(request))
        faulthandler.cancel_dump_traceback_later()
        print(reply, flush=True)


if __name__ == "__main__":
    _serve()

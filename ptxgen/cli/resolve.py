"""Finding the kernels and programs that a command line names."""

import contextlib
import re
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from ptxgen.builder.kernel import Kernel
from ptxgen.builder.origin import authors_traceback
from ptxgen.cli.completion import device_names
from ptxgen.errors import InputError, PtxgenError, unknown
from ptxgen.files import read_bytes
from ptxgen.ir.program import Manifest, ParamValue, Program
from ptxgen.isa.targets import DEFAULT_TARGET, Target
from ptxgen.shipping.foreign import with_manifest

Params = Annotated[
    list[str] | None, typer.Option("--param", "-p", metavar="NAME=VALUE", help="Set a parameter of the kernel.")
]
DeviceName = Annotated[
    str | None, typer.Option("--device", "-d", help="cuda, cuda:N, sim or sim:TARGET.", autocompletion=device_names)
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]


def sizes(option: str, text: str, most: int = 3) -> list[int]:
    if not re.fullmatch(rf"\s*\(?\d{{1,10}}(\s*[,x]\s*\d{{1,10}}){{0,{most - 1}}}\)?\s*", text, re.ASCII):
        raise InputError(f"{option} takes up to {most} whole numbers, such as 5{',2' * (most - 1)}, not {text!r}.")
    return [int(number) for number in re.findall(r"\d+", text)]


def say(message: str) -> None:
    print(message, file=sys.stderr)


def catalogue() -> dict[str, Kernel]:
    from ptxgen.kernels import CATALOGUE  # --help can do without it.

    return CATALOGUE


def parameters(settings: list[str] | None) -> dict[str, str]:
    texts = {}
    for setting in settings or []:
        key, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"Write a parameter as -p NAME=VALUE, not {setting!r}.")
        texts[key.strip()] = value.strip()
    return texts


def ptx_file(subject: str) -> tuple[Path, str | None] | None:
    """Return the path and the entry that `FILE.ptx` or `FILE.ptx:ENTRY` names, and None for any other subject."""
    found = re.fullmatch(r"(.*\.ptx)(?::([^:/\\]+))?", subject, re.IGNORECASE | re.DOTALL)
    return found and (Path(found[1]), found[2])


def program_of(subject: str, gpu: Target | None, params: list[str] | None) -> Program:
    """Return the program that `subject` names: a kernel, which is built, or a PTX file."""
    path = Path(subject)
    is_file = path.suffix.lower() == ".ptx" or (path.suffix != ".py" and subject not in catalogue() and path.is_file())
    if not is_file:
        return build(subject, gpu or DEFAULT_TARGET, params)
    if params:
        raise InputError("-p sets the parameters of a kernel; a PTX file has none.")
    return Program.read(path)


def asked_for(kernel: Kernel, manifest: Manifest, settings: list[str] | None) -> dict[str, ParamValue | None]:
    """Return the parameters that the user asked for, without the choices that the kernel made itself."""
    return {**kernel.defaults, **{name: manifest.params[name] for name in parameters(settings)}}


class Finder:
    """Builds kernels by name. Paths are relative to `folder`, and each Python file is run only once."""

    def __init__(self, folder: Path = Path()) -> None:
        self._folder = folder
        self._modules: dict[Path, types.ModuleType] = {}

    def build(self, name: str, target: Target, params: Mapping[str, Any]) -> Program:
        """Build a catalogue name, `file.py:function` or `file.ptx:entry`. A parameter's value may be given as text."""
        if named := ptx_file(name):
            return with_manifest(Program.read(self._folder / named[0]), named[1], target, params)
        file, _, function = name.rpartition(":") if ".py:" in name else (name, "", "")
        if not file.endswith(".py"):
            if name not in catalogue():
                raise unknown("kernel", name, catalogue())
            return catalogue()[name]._build_from_text(target, params)
        if not (path := self._folder / file).is_file():
            raise InputError(f"There is no file {path}.")
        with _users_code():
            if (whole := path.resolve()) not in self._modules:
                self._modules[whole] = _run(whole, f"__ptxgen_user_{len(self._modules)}__")
            return _kernel_in(self._modules[whole], path, function)._build_from_text(target, params)


def build(name: str, target: Target, settings: list[str] | None) -> Program:
    return Finder().build(name, target, parameters(settings))


def _run(path: Path, name: str) -> types.ModuleType:
    """Run a Python file from its source, since cached bytecode misses a quick edit that keeps the file's size."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))  # As `python file.py` does.
    exec(compile(read_bytes(path), path, "exec"), vars(module))
    return module


def _kernel_in(module: types.ModuleType, path: Path, name: str) -> Kernel:
    kernels = {key: value for key, value in vars(module).items() if isinstance(value, Kernel)}
    kernels |= {value.name: value for value in kernels.values() if value.name not in kernels}
    if name in kernels:
        return kernels[name]
    if not name:
        raise InputError(f"Name the kernel too, as {path}:NAME. The file has: {', '.join(kernels) or 'none'}.")
    if name in vars(module):
        raise InputError(f"{name} in {path} is not a kernel; put @kernel above it.")
    raise unknown("kernel", name, kernels)


@contextlib.contextmanager
def _users_code() -> Iterator[None]:
    """Run the user's code: its output goes to stderr, not into the PTX, and its errors are reported at their line."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except PtxgenError:
        raise
    except SystemExit as error:  # Else a build could succeed with nothing written.
        _, line = authors_traceback(error.__traceback__)
        way_out = 'put what it does as a script under `if __name__ == "__main__":`'
        raise InputError(f"The file exits while it is read; {way_out}.", line.quote() if line else "") from None
    except SyntaxError as error:
        raise InputError(f"SyntaxError: {error.msg}", f"{error.filename}:{error.lineno}:") from None
    except Exception as error:
        _, line = authors_traceback(error.__traceback__)
        raise InputError(f"{type(error).__name__}: {error}", line.quote() if line else "") from None

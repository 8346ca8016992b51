"""Finding a model's files: one safetensors file, a folder, or a name on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from attrs import frozen

from ptxgen.checkpoints.container import Stored, read_header
from ptxgen.errors import InputError
from ptxgen.records import reading

CONFIG, INDEX = "config.json", "model.safetensors.index.json"

_COMPANIONS = ".json", ".txt", ".model", ".jinja", ".tiktoken", ".py"
"""The endings of the configuration's and the tokeniser's files."""


@frozen
class Model:
    tensors: dict[str, Stored]
    config: dict[str, Any]
    companions: list[Path]

    @classmethod
    def find(cls, model: str | os.PathLike[str]) -> "Model":
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"A model is a path or a hub name, not a {type(model).__name__}.")
        path = Path(model).expanduser()
        if not os.fspath(model) or not os.path.exists(path):
            path = _download(os.fspath(model))
        if not path.is_dir():
            return cls(read_header(path), {}, [])
        tensors: dict[str, Stored] = {}
        shards, listed = _shards(path)
        for shard in shards:
            found = read_header(shard)
            if twice := tensors.keys() & found.keys():
                raise InputError(
                    f"{min(twice)} is in both {tensors[min(twice)].path} and {shard}; keep one of the files."
                )
            tensors |= found
        if missing := listed - tensors.keys():
            raise InputError(f"{path / INDEX} lists {min(missing)}, which no shard holds; download the model again.")
        others = (each for each in sorted(path.iterdir()) if each.is_file() and not each.name.endswith(".index.json"))
        companions = [
            each for each in others if each.suffix in _COMPANIONS or each.name.startswith(("LICENSE", "NOTICE"))
        ]
        return cls(tensors, read_json(path / CONFIG) if (path / CONFIG).exists() else {}, companions)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, "JSON") as document:
        if not isinstance(document, dict):
            raise InputError(f"This must hold a JSON object, not {json.dumps(document)[:20]}.")
        return document


def _shards(folder: Path) -> tuple[list[Path], set[str]]:
    """And the tensors that the index lists, if there is one."""
    if (folder / INDEX).exists():
        files = read_json(folder / INDEX).get("weight_map")
        if (
            not files
            or not isinstance(files, dict)
            or any(not isinstance(n, str) or Path(n).name != n for n in files.values())
        ):
            raise InputError(f'{folder / INDEX} must have a "weight_map" from tensors to files in its own folder.')
        return [folder / name for name in sorted(set(files.values()))], set(files)
    whole = folder / "model.safetensors"
    if not (shards := [whole] if whole.exists() else sorted(folder.glob("[!.]*.safetensors"))):
        raise InputError(f"{folder} has no .safetensors file; save the model with safe_serialization.")
    return shards, set()


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or name.endswith(".safetensors"):
        raise InputError(f"There is no file or folder {name!r}.")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise InputError(f"There is no folder {name}; to look on the hub, install ptxgen's `models` extra.") from None
    wanted = ["model*.safetensors", "LICENSE*", "NOTICE*", *(f"*{ending}" for ending in _COMPANIONS)]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub's client has no one base class for its own and the network's.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"{name} is no file or folder, and the hub did not give it: {reason}") from None

"""`ptxgen generate`."""

import json
import re
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from ptxgen.cli.resolve import AsJson, DeviceName, say
from ptxgen.errors import InputError
from ptxgen.progress import progress_bar

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="The model's folder, or its name on the Hugging Face Hub.")
    ],
    prompt: Annotated[str, typer.Option(help="The user's message.")],
    weights: Annotated[
        str | None, typer.Option(metavar="bf16|nvfp4", help="The weights' format. Default: as they are stored.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, max=2**31, help="The most tokens to generate.")] = 256,
    device: DeviceName = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    activations: Annotated[
        str, typer.Option(metavar="auto|bf16", help="With bf16, the prompt's activations are not quantised.")
    ] = "auto",
    temperature: Annotated[float, typer.Option(help="The sampling temperature; 0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Sample among this many likeliest tokens; 0 for all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample among the fewest tokens with this total probability.")] = 1.0,
    seed: Annotated[int, typer.Option(help="The random seed for sampling.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Answer a prompt with a language model that runs on the library's PTX alone."""
    from ptxgen.checkpoints import Checkpoint
    from ptxgen.kernels.llm.launches import check_sampling
    from ptxgen.models import Chat, Decoder
    from ptxgen.models.architecture import Architecture

    check_sampling(seed, temperature, top_k, top_p)
    checkpoint = Checkpoint(model)
    limit, chat = Architecture.of(checkpoint.config).context, Chat(checkpoint)
    if system is not None and (raw or not chat.has_template):
        raise InputError("A system message needs a chat template; put it into the prompt.")
    if not (raw or chat.has_template):
        say("The model has no chat template, so it goes on from the prompt's text.")
    messages = [
        {"role": role, "content": text} for role, text in [("system", system), ("user", prompt)] if text is not None
    ]
    ids = chat.encode(messages) if chat.has_template and not raw else chat.encode(prompt, raw=True)
    if not ids:
        raise InputError("The prompt is empty; give the model some text to go on from.")
    if len(ids) > limit:
        raise InputError(f"The prompt is {len(ids)} tokens, past the model's context length of {limit}; shorten it.")

    choices: dict[str, Any] = {"weights": weights, "activations": activations, "device": device}
    with progress_bar("Loading") as progress:
        decoder = Decoder(checkpoint, context=min(limit, len(ids) + max_tokens), progress=progress, **choices)
    say(f"Reading {len(ids)} tokens on {decoder.device}.")
    tokens, times = list[int](), [time.perf_counter()]

    def chosen() -> Iterator[int]:
        for token in decoder.generate(
            ids, max_tokens, stop=chat.stop, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
        ):
            tokens.append(token)
            times.append(time.perf_counter())
            yield token

    text = _write(chat.stream(chosen()), quiet=as_json)
    end = "stop" if tokens[-1] in chat.stop else "max_tokens" if len(tokens) == max_tokens else "context"
    if as_json:
        print(json.dumps({"text": text, "tokens": tokens, "prompt_tokens": ids, "end": end}))
    reason = {"stop": "", "max_tokens": " It reached --max-tokens.", "context": " The context is full."}[end]
    first, rest = times[1] - times[0], times[-1] - times[1]
    say(f"The first token took {first:.2f} s, and {len(tokens) - 1} more {rest:.2f} s.{reason}")


def _write(pieces: Iterator[str], *, quiet: bool) -> str:
    """Print the pieces and return the whole text.

    Control characters are kept from a terminal, and what stdout cannot encode is escaped.
    """
    if quiet:
        return "".join(pieces)
    text, encoding = "", sys.stdout.encoding or "utf-8"
    for piece in pieces:
        shown = _CONTROLS.sub("", piece) if sys.stdout.isatty() else piece
        print(shown.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
        text += piece
    print()
    return text

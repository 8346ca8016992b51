"""From a conversation to a model's tokens, and from its tokens to text."""

import json
import numbers
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from ptxgen.checkpoints import Checkpoint
from ptxgen.checkpoints.source import read_json
from ptxgen.errors import InputError
from ptxgen.files import read_text

_TOKENIZER, _TEMPLATE = "tokenizer.json", "chat_template.jinja"


def _complain(message: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses this conversation: {message}")


def _is_conversation(given: object) -> bool:
    """A template takes what a message lacks as empty, and would drop its text without a word."""
    if not isinstance(given, list | tuple) or not given:
        return False
    return all(isinstance(each, Mapping) and "role" in each and {"content", "tool_calls"} & {*each} for each in given)


class Chat:
    """A model's tokeniser and chat template. `stop` holds the tokens that end an answer."""

    def __init__(self, model: str | os.PathLike[str] | Checkpoint) -> None:
        try:
            import jinja2  # noqa: F401
            import tokenizers
        except ImportError as error:
            raise InputError(f"Text needs the package {error.name}; install ptxgen's `models` extra.") from None
        if not (release := tokenizers.__version__).startswith("0."):
            raise InputError(f'tokenizers {release} has another interface; run pip install "tokenizers<1".')
        checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model)
        files = {path.name: path for path in checkpoint._source.companions}
        if _TOKENIZER not in files:
            raise InputError(f"The model has no {_TOKENIZER}; save its tokeniser beside it, with transformers.")
        text = read_text(files[_TOKENIZER])
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # It has no class of its own.
            raise InputError(f"{files[_TOKENIZER]} is damaged: {error}.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        def settings(name: str) -> dict[str, Any]:
            return read_json(files[name]) if name in files else {}

        given = settings("special_tokens_map.json") | settings("tokenizer_config.json")
        named = {
            key: x.get("content") if isinstance(x, dict) else x for key, x in given.items() if key.endswith("_token")
        }
        self._special = {key: token for key, token in named.items() if isinstance(token, str)}
        template = read_text(files[_TEMPLATE]) if _TEMPLATE in files else given.get("chat_template")
        if isinstance(template, list):
            template = next(
                (x.get("template") for x in template if isinstance(x, dict) and x.get("name") == "default"), None
            )
        self._template = template if isinstance(template, str) else None
        ends = [source.get("eos_token_id") for source in (checkpoint.config, settings("generation_config.json"))]
        ends.append(self._tokenizer.token_to_id(self._special.get("eos_token", "")))
        self.stop = frozenset(
            x for end in ends for x in (end if isinstance(end, list) else [end]) if isinstance(x, int)
        )

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def encode(self, prompt: str | Sequence[Mapping[str, str]], *, raw: bool = False) -> list[int]:
        """A user's message, or messages with a "role" and a "content", up to where the answer starts.

        With `raw`, it is text for the model to go on with.
        """
        if raw and not isinstance(prompt, str):
            raise InputError("A raw prompt is text, not messages.")
        if not isinstance(prompt, str) and not _is_conversation(prompt):
            raise InputError(
                'A prompt is text, or a list of messages such as {"role": "user", "content": "Hello"}; '
                f"not {reprlib.repr(prompt)}."
            )
        text = (
            str(prompt)
            if raw
            else self._render([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The prompt holds {text[error.start]!r}, which is no character; give it as UTF-8."
            ) from None
        return self._tokenizer.encode(text, add_special_tokens=raw).ids

    def _render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """A template is the model's author's code, so it runs in Jinja's sandbox."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        if self._template is None:
            raise InputError("The model has no chat template; give it raw text.")
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        jinja.globals |= {"raise_exception": _complain, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            return jinja.from_string(self._template).render(
                self._special, messages=messages, add_generation_prompt=True
            )
        except InputError:
            raise
        except Exception as error:  # Whatever the template's own expressions raise.
            raise InputError(f"The model's chat template failed: {error}. Raw text does without it.") from None

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Text in whole characters, as soon as the tokens give it. Special tokens and those in `stop` give none."""
        from tokenizers.decoders import DecodeStream

        pieces = DecodeStream(skip_special_tokens=True)
        for token in tokens if isinstance(tokens, Iterable) else [None]:
            if not isinstance(token, numbers.Integral) or not 0 <= token < 2**32:
                raise InputError(f"Give tokens one after another, each a whole number; not {reprlib.repr(tokens)}.")
            if token not in self.stop and (text := pieces.step(self._tokenizer, token)):
                yield text

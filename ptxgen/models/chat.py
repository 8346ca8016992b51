"""From a conversation to a model's tokens, and from its tokens to text."""

import numbers
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ptxgen.checkpoints import Checkpoint
from ptxgen.checkpoints.source import Model, read_json
from ptxgen.errors import InputError
from ptxgen.files import read_text
from ptxgen.models.template import Failure, render

_TOKENIZER, _TEMPLATE = "tokenizer.json", "chat_template.jinja"


def _normalised(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a message as `transformers` passes it: without fields of None, and with its reasoning under two names."""
    message = {key: value for key, value in message.items() if value is not None}
    given = [message[key] for key in ("reasoning_content", "thinking", "reasoning") if key in message]
    return {"thinking": given[0], **message, "reasoning_content": given[0]} if given else message


def _is_conversation(given: object) -> bool:
    """Whether `given` is a list of messages. A template would silently render a malformed one as empty."""
    if not isinstance(given, list | tuple) or not given:
        return False
    return all(isinstance(each, Mapping) and "role" in each and {"content", "tool_calls"} & {*each} for each in given)


class Chat:
    """A model's tokeniser and chat template, from a folder, a hub name or a `Checkpoint`.

    The attribute `stop` is the set of tokens that end an answer, to pass to `Decoder.generate`.
    """

    def __init__(self, model: str | os.PathLike[str] | Checkpoint) -> None:
        try:
            import jinja2  # noqa: F401
            import tokenizers
        except ImportError as error:
            raise InputError(f"Text needs the package {error.name}; install ptxgen's `models` extra.") from None
        if not (release := tokenizers.__version__).startswith("0."):
            raise InputError(f'tokenizers {release} has another interface; run pip install "tokenizers<1".')
        found = model._source if isinstance(model, Checkpoint) else Model.find(model)
        files = {path.name: path for path in found.companions}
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
        tokens = {key: token for key, token in given.items() if key.endswith("_token")}
        tokens |= extra if isinstance(extra := given.get("extra_special_tokens"), dict) else {}
        named = {key: token.get("content") if isinstance(token, dict) else token for key, token in tokens.items()}
        self._special = {key: token for key, token in named.items() if isinstance(token, str)}
        template = read_text(files[_TEMPLATE]) if _TEMPLATE in files else given.get("chat_template")
        if isinstance(template, list):
            template = next(
                (x.get("template") for x in template if isinstance(x, dict) and x.get("name") == "default"), None
            )
        self._template = template if isinstance(template, str) else None
        ends = [source.get("eos_token_id") for source in (found.config, settings("generation_config.json"))]
        ends.append(self._tokenizer.token_to_id(self._special.get("eos_token", "")))
        self.stop = frozenset(
            x for end in ends for x in (end if isinstance(end, list) else [end]) if isinstance(x, int)
        )

    @property
    def has_template(self) -> bool:
        """Whether the model has a chat template. Without one, `encode` needs `raw=True`."""
        return self._template is not None

    def encode(self, prompt: str | Sequence[Mapping[str, str]], *, raw: bool = False) -> list[int]:
        """Return the tokens of a conversation, rendered by the chat template up to where the answer starts.

        `prompt` is one message from the user, or a list of messages that each have a "role" and a "content". With
        `raw`, no template is applied: `prompt` is text for the model to continue.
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
        if self._template is None:
            raise InputError("The model has no chat template; give it raw text.")
        variables = {"messages": [*map(_normalised, messages)], "tools": None, "documents": None}
        try:
            return render(self._template, {**self._special, **variables, "add_generation_prompt": True})
        except Failure as error:
            raise InputError(f"The model's chat template {error}") from None

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Decode tokens as they arrive, yielding whole characters. Special tokens and those in `stop` are left out."""
        from tokenizers.decoders import DecodeStream

        pieces = DecodeStream(skip_special_tokens=True)
        for token in tokens if isinstance(tokens, Iterable) else [None]:
            if not isinstance(token, numbers.Integral) or not 0 <= token < 2**32:
                raise InputError(f"Give tokens one after another, each a whole number; not {reprlib.repr(tokens)}.")
            if token not in self.stop and (text := pieces.step(self._tokenizer, token)):
                yield text

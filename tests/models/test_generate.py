import json
import shutil
import tomllib

import pytest
import tokenizers
from packaging.requirements import Requirement
from support.llms import reference
from support.pages import blocks
from support.paths import ROOT
from transformers import PreTrainedTokenizerFast

from ptxgen.checkpoints.container import Stored
from ptxgen.errors import InputError
from ptxgen.models import Chat, Decoder


def test_the_chat_template_gives_transformers_tokens(qwen3):
    messages = [{"role": "system", "content": "{{ 1 + 1 }}"}, {"role": "user", "content": "héllo\n"}]
    theirs = PreTrainedTokenizerFast.from_pretrained(qwen3).apply_chat_template(messages, add_generation_prompt=True)
    assert Chat(qwen3).encode(messages) == theirs["input_ids"]
    with pytest.raises(InputError, match="refuses this conversation: late system message"):
        Chat(qwen3).encode(messages[::-1])


def test_text_streams_in_whole_characters(qwen3):
    chat = Chat(qwen3)
    assert list(chat.stream([*chat.encode("a€<s>b", raw=True), *chat.stop])) == ["a", "€", "b"]
    assert chat.stop == {257}


def test_the_extra_installs_no_tokenizers_that_chat_refuses(qwen3, monkeypatch):
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["models"]
    (allowed,) = (each.specifier for each in map(Requirement, extra) if each.name == "tokenizers")
    assert (tokenizers.__version__ in allowed, "1.0.0" in allowed) == (True, False)
    monkeypatch.setattr(tokenizers, "__version__", "1.0.0")
    with pytest.raises(InputError, match='pip install "tokenizers<1"'):
        Chat(qwen3)


@pytest.mark.parametrize(
    "prompt", [["hi"], {"role": "user", "content": "hi"}, [{"role": "user", "text": "hi"}], b"hi", [], None]
)
def test_what_is_no_conversation_is_not_encoded_as_an_empty_one(qwen3, prompt):
    with pytest.raises(InputError, match="A prompt is text, or a list of messages"):
        Chat(qwen3).encode(prompt)


def test_wrong_arguments_from_python_are_named(qwen3):
    chat, decoder = Chat(qwen3), Decoder(qwen3, device="sim", context=8)
    for mistake, message in [
        (lambda: Chat(None), "A model is a path or a hub name"),
        (lambda: Decoder(chat, device="sim"), "A model is a path or a hub name"),
        (lambda: Decoder(qwen3, progress=True), "progress is a function"),
        *((lambda x=x: list(chat.stream(x)), "each a whole number") for x in ["hi", 5, [-1], [[70]]]),
        *((lambda x=x: decoder.generate([1], stop=x), "tokens as numbers") for x in [5, None, "</s>", ["</s>"]]),
        (lambda: decoder.feed([[1], [1, 2]]), "a list of one or more tokens"),
    ]:
        with pytest.raises(InputError, match=message):
            mistake()


def test_files_with_a_bom_and_crlf_read_like_clean_ones(qwen3, tmp_path):
    folder = shutil.copytree(qwen3, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Chat(folder).encode("hi") == Chat(qwen3).encode("hi")


def test_a_template_stays_in_its_sandbox(qwen3, tmp_path):
    folder = shutil.copytree(qwen3, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(InputError, match=r"chat template failed.*unsafe"):
        Chat(folder).encode("hi")


def with_template(model, folder, template):
    (shutil.copytree(model, folder / "model") / "chat_template.jinja").write_text(template)
    return folder / "model"


def test_a_template_gets_the_variables_tags_and_filters_of_transformers(qwen3, tmp_path):
    template = """{{ tools is none }}{{ documents is none }}{{ dict.fromkeys('ab') }}{{ dict(a=strftime_now('%%')) }}
    {% for m in messages %}{% generation %}{{ m | tojson(sort_keys=true) }}{% endgeneration %}{% break %}{% endfor %}"""
    folder = with_template(qwen3, tmp_path, template)
    messages = [{"role": "assistant", "content": "<é>", "name": None, "reasoning": "so"}] * 2
    theirs = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(messages, add_generation_prompt=True)
    assert Chat(folder).encode(messages) == theirs["input_ids"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for i in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "wrote past the limit of 1,0"),
        ("{{ ('a' * messages|length * 10**10)|length }}", "grew past the limit of 512 MiB"),
        pytest.param(
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
            "ran past the limit of 3 seconds",
            marks=pytest.mark.full,
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_template_without_bounds_is_refused_and_the_next_one_runs(qwen3, tmp_path, template, message):
    with pytest.raises(InputError, match=message):
        Chat(with_template(qwen3, tmp_path, template)).encode("hi")
    assert len(Chat(qwen3).encode("hi")) == 11


def test_generate_prints_the_greedy_answer_alone_on_stdout(cli, qwen3):
    report = json.loads(cli(f"generate {qwen3} --prompt hi --max-tokens 3 --json").out)
    prompt, tokens = report["prompt_tokens"], report["tokens"]
    assert (prompt, len(tokens), report["end"]) == (Chat(qwen3).encode("hi"), 3, "max_tokens")
    assert tokens == reference(qwen3, prompt + tokens[:-1])[0].argmax(1)[-3:].tolist()
    done = cli(f"generate {qwen3} --prompt hi --max-tokens 3")
    assert (done.code, done.out) == (0, report["text"] + "\n")
    assert "Reading 11 tokens on sim:sm_120a" in done.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"--prompt {'a' * 60}", "The prompt is 69 tokens, past the model's context length of 64"),
        ("--prompt '' --raw", "The prompt is empty"),
        ("--prompt \udcff", "no character"),
        ("--prompt a --raw --system b", "needs a chat template"),
        ("--prompt a --weights fp4", "Did you mean 'nvfp4'"),
        ("--prompt a --top-p 2", "top_p"),
        ("--prompt a --device sim:sm_75", "needs sm_80"),
    ],
)
def test_generate_refuses_before_any_work(cli, qwen3, monkeypatch, options, message):
    monkeypatch.setattr(Stored, "read", None)
    done = cli(f"generate {qwen3} {options}")
    assert (done.code, done.out) == (2, "")
    assert message in done.err


def test_the_manuals_example_runs_on_a_small_model(qwen3):
    (code,) = blocks(ROOT / "docs/models.md", "py")
    exec(code.replace("Qwen/Qwen3-8B", str(qwen3)).replace("8192", "64").replace("), 64,", "), 1,"), found := {})
    assert found["logits"].shape == (264,)


def test_a_model_with_no_tokeniser_is_named(cli, llama):
    assert "has no tokenizer.json" in cli(f"generate {llama} --prompt a").err

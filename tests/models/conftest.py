import json

import pytest
from support.llms import save_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = """{% for message in messages %}
    {% if message.role == 'system' and loop.index > 1 %}{{ raise_exception('late system message') }}{% endif %}
{{ bos_token }}{{ message.role }}:{{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}{% endif %}"""


@pytest.fixture(autouse=True)
def _fast_sums(monkeypatch):
    """Whole models take too long with the tensor cores' exact sums."""
    monkeypatch.setenv("PTXGEN_SUMS", "fast")


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    """With a token for each byte, and a chat template."""
    folder = save_model(tmp_path_factory.mktemp("qwen3"), "qwen3", vocab_size=264, num_hidden_layers=1, head_dim=128)
    tokenizer = Tokenizer(models.BPE({x: n for n, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """In shards, with tied embeddings and the rope scaling of Llama 3."""
    rope = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 32}
    return save_model(
        tmp_path_factory.mktemp("llama"), "llama", "200KB", tie_word_embeddings=True, rope_parameters=rope
    )

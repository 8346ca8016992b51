"""The attention back end for `transformers`, against its eager attention in f32."""

import copy

import pytest
import torch
import transformers
from support.llm import F16, full

from ptxgen import ops
from ptxgen.errors import InputError

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.3, "pad_token_id": 0}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 16}
IDS = torch.randint(3, 50, (3, 12), generator=torch.Generator().manual_seed(0))
PADDING = torch.tensor([[1] * 12, [0] * 5 + [1] * 7, [1] * 9 + [0] * 3])


def pair(family, auto=transformers.AutoModelForCausalLM, **config):
    """One model with our attention in f16, and with eager attention in f32."""
    ops.register_with_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **config)
    ours = auto.from_config(copy.deepcopy(config), attn_implementation="ptxgen", dtype=F16).eval()
    eager = auto.from_config(config, attn_implementation="eager").eval()
    eager.load_state_dict(ours.state_dict())
    return ours, eager


def assert_close(ours, theirs):
    assert (ours - theirs).abs().max() < 0.01 * theirs.abs().max()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        full("mistral", DECODER | {"sliding_window": 4}),
        full("llama", DECODER | {"head_dim": 24}),
        full("gemma2", DECODER | {"attn_logit_softcapping": 1.0, "sliding_window": 5, "query_pre_attn_scalar": 9}),
        full("gpt_oss", DECODER | {"num_local_experts": 1, "num_experts_per_tok": 1, "num_hidden_layers": 2}),
        full("bert", SIZES),
        full("modernbert", SIZES | {"local_attention": 4, "num_hidden_layers": 2}),
    ],
)
@torch.no_grad()
def test_a_batch_gives_eager_attentions_states_with_padding_or_without(family, config):
    ours, eager = pair(family, transformers.AutoModel, **config)
    assert_close(ours(IDS)[0], eager(IDS)[0])
    assert_close(*(model(IDS, attention_mask=PADDING)[0][PADDING.bool()] for model in (ours, eager)))


@pytest.mark.parametrize(
    ("cache", "rows", "window"),
    [("dynamic", 2, 4), full("dynamic", 1, None), full("static", 2, None), full("static", 2, 4)],
)
def test_generation_gives_eager_attentions_logits(cache, rows, window):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours, eager = (
        model.generate(IDS[:rows], attention_mask=PADDING[:rows], cache_implementation=cache, **options).logits
        for model in pair("mistral", **DECODER, sliding_window=window)
    )
    assert_close(torch.stack(ours), torch.stack(eager))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.float()(IDS), "bfloat16 or float16, not torch.float32"),
        (lambda model: model.train()(IDS), "has no gradient"),
        (lambda model: model(IDS, attention_mask=torch.ones(3, 1, 12, 12, dtype=torch.bool)), "takes no matrix"),
        (lambda model: model(IDS, position_ids=torch.arange(12)[None] % 6, use_cache=False), "not remap|not packed"),
    ],
)
def test_what_the_kernels_cannot_do_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(pair("llama", **DECODER)[0])

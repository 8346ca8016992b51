"""Small seeded models, and what transformers makes of any model, with or without torchao's NVFP4."""

import numpy as np
import torch
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"head_dim": 64, "vocab_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 64}
_TOP = 448 * 6


def save_model(folder, family, shard="1GB", **settings):
    """Its weights are large enough for attention, and each norm, to matter."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.parameters():
        weight.data.normal_(*((1, 0.3) if weight.ndim == 1 else (0, 1.5 * weight.shape[1] ** -0.5)))
    model.save_pretrained(folder, max_shard_size=shard)
    return folder


def fake_quantized(x, largest=None):
    scale = torch.as_tensor(x.float().abs().max() if largest is None else largest).float() / _TOP
    flat = NVFP4Tensor.to_nvfp4(x.float().reshape(-1, x.shape[-1]), per_tensor_scale=scale)
    return flat.dequantize(torch.float32).reshape(x.shape)


def _fake_quantize(layer, prompt):
    """Its weights and, for the first `prompt` tokens, each product's input, with the documented tensor scales."""
    attention, mlp = layer.self_attn, layer.mlp
    qkv = attention.q_proj, attention.k_proj, attention.v_proj
    norms = dict.fromkeys(qkv, layer.input_layernorm) | dict.fromkeys(
        [mlp.gate_proj, mlp.up_proj], layer.post_attention_layernorm
    )
    shared = max(linear.weight.abs().max() for linear in qkv)
    for linear in [*norms, attention.o_proj, mlp.down_proj]:
        weight = fake_quantized(linear.weight.data, shared if linear in qkv else None)
        bound = linear.in_features**0.5 * norms[linear].weight.float().abs().max() if linear in norms else None

        def forward(x, weight=weight, bound=bound):
            rows = torch.cat([fake_quantized(x[:, :prompt], bound), x[:, prompt:].float()], 1) if prompt else x.float()
            return (rows @ weight.T).to(x.dtype)

        linear.forward = forward


def reference(folder, tokens, *, nvfp4=False, narrow_prompt=0, **loading):
    """The logits after each token in f32, and how far from those transformers' own are in bf16."""
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **loading).requires_grad_(False)
        for layer in model.model.layers if nvfp4 else ():
            _fake_quantize(layer, narrow_prompt)
        found.append(model(torch.tensor([tokens])).logits[0].float().numpy())
    return found[0], found[1] - found[0]


def assert_follows(decoder, tokens, prompt, expected, rounding):
    """Given the same tokens, each step's logits are within twice what rounding to bf16 does to transformers' own.

    The choice is the same wherever the margin allows no other.
    """
    decoder.reset()
    ours = np.array([decoder.feed(tokens[:prompt]), *(decoder.feed([token]) for token in tokens[prompt:])])
    expected, rounding = expected[prompt - 1 :], rounding[prompt - 1 :]
    tolerance, errors = 2 * np.abs(rounding).max(), ours - expected
    print(f"Largest error {np.abs(errors).max():.3f}, and transformers' in bf16 {tolerance / 2:.3f}")
    print(
        f"Root mean square {errors.std():.3f} and {rounding.std():.3f}, of logits that spread by {expected.std():.2f}"
    )
    assert np.abs(errors).max() <= tolerance
    assert np.linalg.norm(errors) <= 2 * np.linalg.norm(rounding)
    second, first = np.sort(expected)[:, -2:].T
    assert ((ours.argmax(1) == expected.argmax(1)) | (first - second <= tolerance)).all()
    return ours

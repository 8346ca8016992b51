"""Models of transformers with quantised layers, against the same models with the restored weights."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import producers
from support.llms import save_model
from support.pages import blocks
from support.paths import ROOT
from transformers import AutoModelForCausalLM, Mxfp4Config

from ptxgen import checkpoints, nn, ops
from ptxgen.errors import InputError
from ptxgen.nn.experts import NAMES, weights_of

TOKENS = torch.tensor([[5, 17, 40, 3, 90]])
SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64}
MIXTURES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    def folder(family, made={}):  # noqa: B006 - The models that this module has saved.
        if family not in made:
            more = (
                MIXTURES[family] | {"num_experts_per_tok": 2} if family in MIXTURES else {"tie_word_embeddings": True}
            )
            made[family] = save_model(tmp_path_factory.mktemp(family), family, **SIZES | more)
        return made[family]

    return folder


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits.float()


def restored(model, folder):
    """The original model in f32, with the values that `model`'s quantised weights stand for."""
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            pairs = [(plain.get_submodule(name).weight.data, module.quantized_weight)]
        elif isinstance(module, nn.Experts):
            pairs = zip(weights_of(plain.get_submodule(name)), map(module._quantized, NAMES), strict=True)
        else:
            continue
        for original, quantized in pairs:
            values = ops.dequantize(quantized)
            assert (values - original).norm() < 0.2 * original.norm()
            original.copy_(values)
    return plain


def assert_close(model, expected):
    assert (logits(model) - logits(expected)).norm() < 0.02 * logits(expected).norm()


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize(("family", "scheme"), [("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4"), ("mixtral", "fp8")])
@pytest.mark.sweep(3)
def test_a_mixture_follows_its_own_logits(folder_of, family, scheme):
    model = nn.quantize_(AutoModelForCausalLM.from_pretrained(folder := folder_of(family)), scheme)
    assert (count(model, nn.Linear), count(model, nn.Experts)) == (4, 1)
    assert_close(model, restored(model, folder))


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama"])
def test_a_model_that_is_quantised_as_it_loads_is_copied_compiled_saved_and_loaded(folder_of, tmp_path, family):
    model = nn.from_pretrained(folder := folder_of(family), "nvfp4")
    expected = logits(nn.quantize_(AutoModelForCausalLM.from_pretrained(folder), "nvfp4"))
    model.save_pretrained(tmp_path)
    for each in (model, copy.deepcopy(model), nn.from_pretrained(tmp_path)):
        assert torch.equal(logits(each), expected)
    mlp, x = model.model.layers[0].mlp, torch.randn(1, 2, 64).bfloat16()
    torch.testing.assert_close(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), mlp(x), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "scheme"), [("llama", "nvfp4"), ("qwen3_moe", "fp8_block"), ("mixtral", "mxfp4"), ("qwen3_moe", "nvfp4")]
)
@pytest.mark.sweep(4)
def test_a_quantised_checkpoint_loads_without_being_restored(folder_of, tmp_path, monkeypatch, family, scheme):
    checkpoints.quantize(folder_of(family), scheme, tmp_path)
    monkeypatch.setattr(ops, "dequantize", None)
    model = nn.from_pretrained(tmp_path, activations=None)
    floats = {name.split(".")[-2] for name, x in model.named_parameters() if x.is_floating_point() and x.ndim > 1}
    assert floats <= {"embed_tokens", "lm_head", "gate"}
    assert_close(model, AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.full
def test_gpt_oss_loads_as_it_is_published(folder_of, tmp_path):
    AutoModelForCausalLM.from_pretrained(folder_of("gpt_oss")).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        q = ops.quantize(tensors.pop(name).mT, "mxfp4,layout=plain")
        tensors |= {f"{name}_blocks": q.data.unflatten(-1, (-1, 16)), f"{name}_scales": q.scales.view(torch.uint8)}
    producers.rewrite(tmp_path, tensors, {"quant_method": "mxfp4"})
    model = nn.from_pretrained(tmp_path)
    assert (count(model, nn.Linear), count(model, nn.Experts)) == (0, 1)
    restoring = Mxfp4Config(dequantize=True)  # Otherwise transformers fetches its kernels from the hub.
    assert_close(model, AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=restoring))


@pytest.mark.full
@pytest.mark.parametrize(("device", "is_used"), [("sim:sm_89", True), ("sim:sm_80", False)])
def test_calibrated_scales_are_used_where_the_tensor_cores_take_fp8(folder_of, tmp_path, monkeypatch, device, is_used):
    monkeypatch.setenv("PTXGEN_DEVICE", device)
    producers.compressed_tensors(folder_of("llama"), tmp_path, "FP8")
    name, x = "model.layers.0.mlp.up_proj", torch.randn(3, 64).bfloat16() * 4  # Past what was calibrated.
    ours, theirs = nn.from_pretrained(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    logits(theirs)  # It restores its weights.
    expected = theirs.get_submodule(name)(x)
    assert ((ours.get_submodule(name)(x) - expected).norm() < 0.02 * expected.norm()) == is_used


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_plain_model_loads_as_transformers_loads_it(folder_of, family):
    ours, theirs = (each.from_pretrained(folder_of(family)) for each in (nn, AutoModelForCausalLM))
    assert torch.equal(logits(ours), logits(theirs))
    assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == (family == "llama")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, _: tensors.pop("model.norm.weight"), "lack model.norm.weight"),
        (lambda tensors, _: tensors.pop("model.embed_tokens.weight"), "lack model.embed_tokens.weight"),
        (lambda tensors, _: tensors.update(extra=torch.ones(1)), "has extra, which LlamaForCausalLM would not use"),
        (lambda _, config: config.update(vocab_size=7), r"config.json makes it \(7, 64\)"),
        (lambda _, config: config.update(model_type="novel"), "transformers cannot build"),
    ],
)
def test_files_that_do_not_fit_the_model_are_refused(folder_of, tmp_path, change, message):
    folder = folder_of("llama")
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    change(tensors, config)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        nn.from_pretrained(tmp_path)


def test_settings_reach_the_configuration_and_others_are_refused(folder_of):
    model = nn.from_pretrained(folder_of("llama"), attn_implementation="ptxgen", rms_norm_eps=0.5, dtype=torch.float16)
    assert (model.config._attn_implementation, model.config.rms_norm_eps, model.dtype) == ("ptxgen", 0.5, torch.float16)
    with pytest.raises(InputError, match="device_map is neither an argument"):
        nn.from_pretrained(folder_of("llama"), device_map="auto")


def test_experts_with_another_activation_stay_as_they_are(folder_of):
    model = AutoModelForCausalLM.from_pretrained(folder_of("gpt_oss"))
    model.model.layers[0].mlp.experts.limit = 10.0
    with pytest.warns(UserWarning, match="GptOssExperts is not a gated"), pytest.raises(InputError, match="no linear"):
        nn.quantize_(model, skip=["*_proj"])


@pytest.mark.full
def test_the_manuals_five_lines_answer_with_smollm2(smollm2, monkeypatch, capsys):
    monkeypatch.setenv("PTXGEN_SANITIZE", "0")
    monkeypatch.setenv("PTXGEN_SUMS", "fast")
    code = blocks(ROOT / "docs/pytorch.md", "py")[0]
    exec(code, {})
    assert len([line for line in code.splitlines() if line]) == 5
    assert "The capital of France is Paris" in capsys.readouterr().out

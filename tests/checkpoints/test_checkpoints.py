"""Checkpoints, written by us and read by transformers with compressed-tensors, and the other way round."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.nvfp4 import decode

from ptxgen import checkpoints, ops
from ptxgen.checkpoints import Checkpoint
from ptxgen.checkpoints.outputs import OUTPUTS
from ptxgen.errors import InputError

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def decompressed(folder):
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    settings = CompressedTensorsConfig(run_compressed=False)
    model, report = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """In three shards. The width of its down projections fits NVFP4's groups, but not MX's."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 144, "num_attention_heads": 6, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=1, attention_bias=True, **sizes))
    model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("llama"), max_shard_size="160KB")
    assert len(list(folder.glob("*.safetensors"))) == 3
    return folder


@pytest.mark.parametrize("scheme", OUTPUTS)
@pytest.mark.sweep(3)
def test_transformers_reads_the_weights_that_we_do(llama, tmp_path, scheme):
    summary = checkpoints.quantize(llama, scheme, tmp_path / "out")
    theirs, ours, original = (
        decompressed(tmp_path / "out").state_dict(),
        Checkpoint(tmp_path / "out"),
        Checkpoint(llama),
    )
    assert ours.keys() == original.keys()
    assert ("model.layers.0.mlp.down_proj.weight" in summary.skipped) == scheme.startswith("mx")
    assert len(summary.layers) + len(summary.skipped) == 9
    errors = {f"{layer.name}.weight": layer.error for layer in summary.layers}
    for name, weight in ours.items():
        values, before = (
            (ops.dequantize(weight) if name in errors else weight.astype("f4")),
            original[name].astype("f4"),
        )
        np.testing.assert_allclose(theirs[name].float().numpy(), values, rtol=2**-8)
        assert np.linalg.norm(values - before) == pytest.approx(errors.get(name, 0) * np.linalg.norm(before), rel=1e-4)
    assert max(errors.values()) < (0.13 if "fp4" in scheme else 0.04)


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8"])
def test_a_real_model_still_answers(smollm2, tmp_path, scheme, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.setenv("PTXGEN_SANITIZE", "0")
    assert len(checkpoints.quantize(SMOLLM2, scheme, tmp_path).layers) == 210
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=10, do_sample=False)[0])


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8"])
def test_small_f16_weights_lose_no_more_than_large_ones(tmp_path, scheme):
    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    save_file({"large.weight": weight.half(), "small.weight": (weight * 2**-14).half()}, tmp_path / "m")
    large, small = checkpoints.quantize(tmp_path / "m", scheme, tmp_path / "out").layers
    assert small.error == pytest.approx(large.error, rel=0.05)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "moe_intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3MoeConfig(vocab_size=16, num_hidden_layers=1, num_experts=2, num_experts_per_tok=1, **sizes)
    (model := Qwen3MoeForCausalLM(config).bfloat16()).save_pretrained(folder := tmp_path_factory.mktemp("experts"))
    return folder, model.state_dict()


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "fp8", "fp8_token", "fp8_block"])
@pytest.mark.sweep(5)
def test_transformers_reads_quantised_experts_at_their_size(experts, tmp_path, scheme):
    from transformers import AutoModelForCausalLM

    checkpoints.quantize(experts[0], scheme, tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    for name in ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"):
        assert (theirs[name] - experts[1][name]).norm() < experts[1][name].norm() * (0.13 if "fp4" in scheme else 0.04)
    ours = ops.dequantize(Checkpoint(tmp_path)["model.layers.0.mlp.experts.1.down_proj.weight"])
    np.testing.assert_allclose(theirs[name][1].float(), ours, rtol=2**-7)


@pytest.mark.parametrize(
    ("scheme", "message"), [("nvfp4", "ignores an expert's tensor scale"), ("mxfp8", "cannot load")]
)
def test_experts_that_transformers_would_misread_are_refused(tmp_path, scheme, message):
    save_file({"mlp.experts.0.up_proj.weight": torch.full((2, 32), 1e-3)}, tmp_path / "m")
    with pytest.raises(InputError, match=message):
        checkpoints.quantize(tmp_path / "m", scheme, tmp_path / "out")


def test_layers_that_servers_fuse_share_their_tensor_scale(llama, tmp_path):
    checkpoints.quantize(llama, "nvfp4", tmp_path)
    stored = {name: value for path in tmp_path.glob("*.safetensors") for name, value in load_file(path).items()}
    largest = max(np.abs(Checkpoint(llama)[f"model.layers.0.self_attn.{n}_proj.weight"]).max() for n in "qkv")
    (shared,) = {stored[f"model.layers.0.self_attn.{name}_proj.weight_global_scale"].item() for name in "qkv"}
    assert shared == pytest.approx(2688 / float(largest), rel=2**-7)


@pytest.mark.parametrize(
    "parts",
    [
        lambda data: {"weight_packed": data, "weight_global_scale": torch.tensor([4.0])},
        lambda data: {"weight": data, "weight_scale_2": torch.tensor(0.25), "input_scale": torch.tensor(1.0)},
    ],
    ids=["compressed-tensors", "ModelOpt"],
)
def test_nvfp4_loads_from_either_convention_and_multiplies(tmp_path, parts):
    torch.manual_seed(0)
    data, scales = torch.randint(0, 256, (5, 32), dtype=torch.uint8), (torch.rand(5, 4) * 100).to(torch.float8_e4m3fn)
    save_file({f"a.{name}": value for name, value in (parts(data) | {"weight_scale": scales}).items()}, tmp_path / "m")
    w, expected = Checkpoint(tmp_path / "m")["a.weight"], decode(data.numpy(), scales.float().numpy()) / 4
    assert (str(w.scheme), w.global_scale) == ("nvfp4", 0.25)
    np.testing.assert_array_equal(ops.dequantize(w), expected)
    np.testing.assert_allclose(ops.matmul(w, w, out_dtype="f32"), expected @ expected.T, rtol=1e-5)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight_scale": torch.ones(2, 1).to(torch.float8_e4m3fn)}, "needs one positive weight_scale_2"),
        (
            {"weight_scale": torch.ones(2, 3).to(torch.float8_e4m3fn), "weight_scale_2": torch.ones(1)},
            "which is none of nvfp4",
        ),
        ({"weight_scale": torch.ones(2, 1), "pre_quant_scale": torch.ones(16)}, "not supported"),
    ],
)
def test_an_unknown_convention_is_refused(tmp_path, tensors, message):
    tensors = {"weight": torch.zeros(2, 8, dtype=torch.uint8), **tensors}
    save_file({f"a.{name}": value for name, value in tensors.items()}, tmp_path / "m")
    with pytest.raises(InputError, match=f"Cannot load a.weight: .*{message}"):
        Checkpoint(tmp_path / "m")["a.weight"]


@pytest.fixture
def small(tmp_path):
    tensors = {"a.weight": torch.ones(3, 32), "b.weight": torch.ones(4, 32).half(), "odd.weight": torch.ones(2, 5)}
    tensors |= {"flag": torch.ones(3, dtype=torch.bool), "steps": torch.tensor(7), "mlp.gate.weight": torch.ones(2, 32)}
    (tmp_path / "in").mkdir()
    save_file(tensors, tmp_path / "in/model.safetensors")
    return tmp_path / "in/model.safetensors"


def test_the_command_lists_each_layer_and_what_it_skipped(cli, small):
    code, out, err = cli(f"quantize {small} --scheme mxfp4 -o new/out --skip 'b*'")
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert (code, rows[1], "1 layers in mxfp4, 3 skipped" in err) == (0, "a 3x32 0.00%", True)
    reasons = {"b": "asked for", "mlp.gate": "a router of experts", "odd": "its width of 5 is not a multiple of 32"}
    assert sorted(rows[2:]) == [f"{name}.weight skipped: {reason}" for name, reason in reasons.items()]
    assert json.loads(Path("new/out/config.json").read_text())["quantization_config"]["ignore"] == [
        "b",
        "lm_head",
        "mlp.gate",
        "odd",
    ]
    assert load_file("new/out/model.safetensors")["steps"] == 7
    assert len(json.loads(cli(f"quantize {small.parent} -s fp8 -o other --json").out)["layers"]) == 3
    assert "quantised already" in cli("quantize other -s fp8 -o third").err


def test_nothing_is_overwritten(cli, small):
    before = small.read_bytes()
    os.symlink(small.parent, "link")
    for output in (small, small.parent, "link", "."):
        done = cli(f"quantize {small} -s nvfp4 -o {output}")
        assert (done.code, "nothing is overwritten" in done.err, small.read_bytes()) == (2, True, before)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")], ids=repr)
def test_a_failure_on_the_way_leaves_nothing(small, tmp_path, failure):
    def fail(done, _):
        if done:
            raise failure

    with pytest.raises((KeyboardInterrupt, InputError)):
        checkpoints.quantize(small, "nvfp4", tmp_path / "out", progress=fail)
    assert os.listdir(tmp_path) == ["in"]


def test_an_empty_folder_is_filled_and_not_replaced(cli, small, monkeypatch):
    os.mkdir("out")
    monkeypatch.chdir("out")
    checkpoints.quantize(small, "fp8", ".")
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]


def test_the_next_run_clears_a_killed_runs_draft_but_not_a_living_ones(small, tmp_path):
    def run_another(done, _):
        if not done:
            checkpoints.quantize(small, "fp8", tmp_path / "second")

    (abandoned := tmp_path / f".ptxgen-draft-{'0' * 32}/files").mkdir(parents=True)
    (abandoned / "model.safetensors").write_bytes(b"half")
    checkpoints.quantize(small, "fp8", tmp_path / "first", progress=run_another)
    assert sorted(os.listdir(tmp_path)) == ["first", "in", "second"]


def test_one_shard_of_two_is_no_model(small):
    shard = small.rename(small.with_name("model-00001-of-00002.safetensors"))
    for model in (shard, shard.parent):
        with pytest.raises(InputError, match="is one of 2 shards"):
            checkpoints.quantize(model, "fp8", small.parent / "out")


def test_a_stale_index_beside_the_whole_model_is_ignored(small):
    (small.parent / "model.safetensors.index.json").write_text('{"weight_map": {"a.weight": "gone.safetensors"}}')
    assert len(Checkpoint(small.parent)) == 6


def test_a_weight_that_is_not_finite_is_named(cli, small):
    save_file({"a.weight": torch.ones(2, 32), "b.weight": torch.full((2, 32), torch.nan)}, small)
    assert "b.weight holds NaN" in cli(f"quantize {small} -s nvfp4 -o out").err
    assert os.listdir() == ["in"]
    assert cli(f"quantize {small} -s nvfp4 -o out --skip b.weight").code == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "cut short in its header"),
        (lambda data: data[:40], "cut short in its header"),
        (lambda data: data[:-1], "is cut short, or has bytes"),
        (lambda data: b"version https://git-lfs", "git lfs pull"),
        (lambda data: b"<html>Not found</html>", "not a safetensors file"),
        (lambda data: data.replace(b"[3,32]", b"[9,32]"), "header is damaged"),
        (lambda data: data.replace(b'"shape"', b'"shope"'), "header is damaged"),
    ],
)
def test_a_damaged_file_gets_a_clear_error(cli, small, damage, message):
    small.write_bytes(damage(small.read_bytes()))
    done = cli(f"quantize {small.parent} -s nvfp4 -o out")
    assert (done.code, message in done.err, str(small) in done.err, os.listdir()) == (2, True, True, ["in"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.weight": "gone.safetensors"}, "Cannot read"),
        ({"c.weight": "part.safetensors"}, "lists c.weight, which no shard holds"),
        ({"a.weight": "../part.safetensors"}, "files in its own folder"),
        ({"a.weight": "part\0.safetensors"}, "files in its own folder"),
        ({"a.weight": "\ud800" * 300}, "files in its own folder"),
    ],
)
def test_a_bad_index_is_refused(small, files, message):
    small.rename(small.with_name("part.safetensors"))
    (small.parent / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}), encoding="utf-8-sig")
    with pytest.raises(InputError, match=message):
        Checkpoint(small.parent)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("./absent -s nvfp4", "no file or folder"),
        (". -s nvfp4", "has no .safetensors file"),
        ("in -s int4", "Choose from: nvfp4, mxfp4"),
        ("in -s nvfp4 --skip '*'", "No tensor of in fits"),
    ],
)
def test_bad_arguments_are_refused(cli, small, line, message):
    done = cli(f"quantize {line} -o out")
    assert (done.code, message in done.err) == (2, True), done.err

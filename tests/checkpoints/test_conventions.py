"""Each convention, packed here a value at a time from its producer's description, and the settings that are refused."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ptxgen import ops
from ptxgen.checkpoints import Checkpoint
from ptxgen.checkpoints.container import Stored
from ptxgen.errors import InputError
from ptxgen.formats import get_scheme

RANDOM = np.random.default_rng(0)
CODES, ZEROS = RANDOM.integers(0, 16, (16, 64)), RANDOM.integers(0, 16, (16, 2))
ZEROS[3] = 0  # The first GPTQ format borrows from its neighbour here.
SCALES = torch.tensor(RANDOM.uniform(0.5, 2, (16, 2))).half()
FP8 = torch.tensor(CODES - 8.0).to(torch.float8_e4m3fn)


def words(rows, order=range(8), less=0):
    packed = [
        [sum(int(row[at + x]) << 4 * n for n, x in enumerate(order)) for at in range(0, len(row), 8)] for row in rows
    ]
    return torch.tensor(((np.array(packed) - less) % 2**32).astype(np.uint32).view(np.int32))


def compressed(weights, inputs=None, named="pack-quantized", **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": named, "config_groups": {"group_0": group}, **more}


def saved(folder, config, tensors):
    save_file({f"a.{name}": x.contiguous().clone() for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


AWQ, GPTQ = ({"quant_method": name, "bits": 4, "group_size": 32} for name in ("awq", "gptq"))
INT4, E4M3 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}, {"num_bits": 8, "type": "float"}
EVEN_THEN_ODD = 0, 2, 4, 6, 1, 3, 5, 7
BY_GPTQ = {"qweight": words(CODES).T, "scales": SCALES.T, "g_idx": torch.arange(64, dtype=torch.int32) // 32}
PACKED = {"weight_packed": words(CODES), "weight_scale": SCALES, "weight_shape": torch.tensor([16, 64])}
BY_BLOCKS = {"quant_method": "fp8", "weight_block_size": [1, 32]}


@pytest.mark.parametrize(
    ("config", "tensors", "zeros"),
    [
        (
            AWQ,
            {"qweight": words(CODES.T, EVEN_THEN_ODD), "qzeros": words(ZEROS.T, EVEN_THEN_ODD), "scales": SCALES.T},
            ZEROS,
        ),
        (GPTQ | {"sym": False}, BY_GPTQ | {"qzeros": words(ZEROS.T, less=0x11111111)}, ZEROS),
        (GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}, BY_GPTQ | {"qzeros": words(ZEROS.T)}, ZEROS),
        (GPTQ | {"sym": True}, BY_GPTQ | {"qzeros": words(np.full((2, 16), 7))}, None),
        (compressed(INT4), PACKED, None),
        (compressed(INT4 | {"symmetric": False}), PACKED | {"weight_zero_point": words(ZEROS.T).T}, ZEROS),
        (BY_BLOCKS, {"weight": FP8, "weight_scale_inv": SCALES}, None),
        (None, {"weight": torch.tensor(CODES - 8, dtype=torch.int8), "weight_scale": SCALES}, None),
    ],
)
def test_a_weight_is_its_codes_less_their_zero_points_times_their_scales(tmp_path, config, tensors, zeros):
    ((name, weight),) = Checkpoint(saved(tmp_path, config, tensors)).items()
    expected = (CODES - (8 if zeros is None else zeros.repeat(32, 1))) * SCALES.double().numpy().repeat(32, 1)
    assert (name, weight.scheme.zero_point) == ("a.weight", zeros is not None)
    np.testing.assert_array_equal(ops.dequantize(weight), expected)


def test_the_experts_of_gpt_oss_are_what_transformers_restores(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.tensor(RANDOM.integers(0, 256, (2, 6, 3, 16)), dtype=torch.uint8)
    scales = torch.tensor(RANDOM.integers(120, 130, (2, 6, 3)), dtype=torch.uint8)
    tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    ours = Checkpoint(saved(tmp_path, {"quant_method": "mxfp4"}, tensors))["a.down_proj"]
    np.testing.assert_array_equal(ops.dequantize(ours), convert_moe_packed_tensors(blocks, scales).float().mT)


NVFP4 = {"weight_scale": FP8[:, :4].float().abs().to(FP8.dtype)}, torch.zeros(16, 32, dtype=torch.uint8)
FOUR, STATIC = torch.tensor(4.0), {"weight": FP8, "weight_scale": torch.ones(1), "input_scale": torch.tensor(4.0)}
FP4 = {"num_bits": 4, "type": "float", "group_size": 16}
TWO_GROUPS = compressed(E4M3, None, "float-quantized")
TWO_GROUPS["config_groups"]["group_1"] = {"targets": ["re:^a$"], "weights": E4M3, "input_activations": E4M3}


@pytest.mark.parametrize(
    ("config", "tensors", "expected"),
    [
        (
            compressed(FP4, FP4 | {"dynamic": "local"}, "nvfp4-pack-quantized"),
            NVFP4[0] | {"weight_packed": NVFP4[1], "weight_global_scale": FOUR, "input_global_scale": FOUR},
            ("nvfp4", 0.25, None),
        ),
        (
            {"quant_method": "modelopt", "quant_algo": "NVFP4"},
            NVFP4[0] | {"weight": NVFP4[1], "weight_scale_2": FOUR, "input_scale": FOUR},
            ("nvfp4", 4, None),
        ),
        ({"quant_algo": "FP8"}, STATIC, ("fp8", None, 4 * 448)),
        (TWO_GROUPS, STATIC, ("fp8", None, 4 * 448)),
        (BY_BLOCKS, {"weight": FP8, "weight_scale_inv": SCALES}, ("e4m3,granularity=32", None, None)),
        (compressed(INT4, {"strategy": "token", "dynamic": True}), PACKED, ("q8f,granularity=row", None, None)),
        (compressed(INT4), PACKED, None),
    ],
)
def test_a_layers_input_has_the_scheme_and_the_scale_that_were_calibrated(tmp_path, config, tensors, expected):
    found = Checkpoint(saved(tmp_path, config, tensors)).activations("a.weight")
    assert found == (expected and (get_scheme(expected[0]).text, *expected[1:]))


@pytest.mark.parametrize(
    ("config", "field"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method of 'bitsandbytes'"),
        ({"quant_method": ["awq"]}, "quant_method"),
        ("awq", "quantization_config"),
        (AWQ | {"version": "gemv"}, "version"),
        (AWQ | {"group_size": 0}, "group_size"),
        (GPTQ | {"bits": 3}, "bits"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo"),
        (BY_BLOCKS | {"fmt": "e5m2"}, "fmt"),
        (compressed(INT4, named="marlin-24"), "format"),
        (compressed(INT4 | {"actorder": "group"}), "actorder"),
        (compressed(INT4 | {"num_bits": 3}), "num_bits"),
        (compressed(INT4, {"symmetric": False}), "symmetric"),
        (compressed(INT4, transform_config={"config_groups": {}}), "transform_config"),
        (compressed(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
    ],
)
def test_what_is_not_implemented_is_refused_by_its_field_before_a_weight_is_read(tmp_path, monkeypatch, config, field):
    monkeypatch.setattr(Stored, "read", None)
    with pytest.raises(InputError, match=field):
        Checkpoint(saved(tmp_path, config, PACKED))


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        (GPTQ, BY_GPTQ | {"qzeros": words(ZEROS.T)}, "calls it symmetric"),
        (GPTQ, BY_GPTQ | {"g_idx": BY_GPTQ["g_idx"].flip(0)}, "reorders its columns"),
        (GPTQ | {"sym": False}, BY_GPTQ, "lack its qzeros"),
        (GPTQ | {"sym": False}, BY_GPTQ | {"qzeros": words(CODES)}, "do not fit scales"),
        (GPTQ | {"group_size": 16}, BY_GPTQ, "which is none of"),
        (None, BY_GPTQ, "no config.json says so"),
        (compressed(INT4), PACKED | {"weight_shape": torch.tensor([16, 60])}, "padded rows"),
        (BY_BLOCKS, {"weight": FP8}, "lack its scales"),
        (BY_BLOCKS, {"weight": FP8.float(), "weight_scale_inv": SCALES}, "no convention"),
    ],
)
def test_tensors_that_contradict_their_convention_are_refused(tmp_path, config, tensors, message):
    with pytest.raises(InputError, match=f"Cannot load a.weight: .*{message}"):
        Checkpoint(saved(tmp_path, config, tensors))["a.weight"]


def test_any_change_of_a_setting_gives_weights_or_a_clear_refusal(tmp_path):
    def changed(value):
        if not isinstance(value, dict) or not value or random.random() < 0.1:
            return ODD[random.integers(len(ODD))]
        key = list(value)[random.integers(len(value))]
        return value | {key: changed(value[key])}

    ODD = [None, 0, -1, 8, 2**70, 0.5, True, "", "re:(", "block", [], [0], ["re:("], [[1]], [1, 2, 3], {}, {"a": 1}]
    random, refusals = np.random.default_rng(0), 0
    seeds = [
        (compressed(INT4, E4M3), PACKED),
        (GPTQ, BY_GPTQ),
        (BY_BLOCKS, {"weight": FP8, "weight_scale_inv": SCALES}),
    ]
    for config, tensors in seeds * 50:
        try:
            checkpoint = Checkpoint(saved(tmp_path, changed(config), tensors))
            checkpoint.activations("a.weight")
        except InputError:
            refusals += 1
    assert 30 < refusals < 150

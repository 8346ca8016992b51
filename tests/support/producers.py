"""Small models that each producer's own library quantises and writes.

Each function takes a bf16 model's folder and a new one. It returns the quantised weights by name, as f32, the way that
the same library restores them.
"""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

SAMPLES = torch.randint(0, 96, (8, 32), generator=torch.Generator().manual_seed(0))


def linear_layers(model):
    return {name: x for name, x in model.named_modules() if name.endswith("_proj")}


def compressed_tensors(source, folder, preset):
    """The scales come from the least and the largest values, as llm-compressor's plainest observer makes them."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, inputs = AutoModelForCausalLM.from_pretrained(source).requires_grad_(False), {}
    hooks = [x.register_forward_pre_hook(inputs.__setitem__) for x in linear_layers(model).values()]
    model(SAMPLES)
    [hook.remove() for hook in hooks]
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for name, layer in linear_layers(model).items():
        kin = [x.weight for other, x in linear_layers(model).items() if other[-7:-5] in "q k v".split() or x is layer]
        scheme, weight, x = layer.quantization_scheme, layer.weight.data, inputs[layer][0]
        found, everything = {}, torch.cat([each.flatten() for each in kin]) if name[-6] in "qkv" else weight
        if hasattr(layer, "weight_global_scale"):
            found["weight_global_scale"] = generate_gparam(everything.min(), everything.max())
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        groups = weight.reshape(rows, -1, columns, weight.shape[1] // columns)
        extremes = groups.amin((1, 3)), groups.amax((1, 3))
        found["weight_scale"], found["weight_zero_point"] = calculate_qparams(
            *extremes, scheme.weights, found.get("weight_global_scale")
        )
        if hasattr(layer, "input_global_scale"):
            found["input_global_scale"] = generate_gparam(x.min(), x.max())
        elif hasattr(layer, "input_scale"):
            found["input_scale"], _ = calculate_qparams(x.min(), x.max(), scheme.input_activations)
        for key in (key for key in found if hasattr(layer, key)):
            getattr(layer, key).data.copy_(found[key].reshape(getattr(layer, key).shape))
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    restored = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    return {name: layer.weight.float() for name, layer in linear_layers(restored).items()}


def block_fp8(source, folder, _):
    """`transformers` quantises a whole model on a GPU only, so its operation is applied to each weight here."""
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model, config = AutoModelForCausalLM.from_pretrained(source), FineGrainedFP8Config(weight_block_size=(64, 128))
    model.save_pretrained(folder)
    tensors, operation = (
        load_file(folder / "model.safetensors"),
        Fp8Quantize(SimpleNamespace(quantization_config=config)),
    )
    for name in linear_layers(model):
        tensors |= operation.convert({f"{name}.weight": [tensors[f"{name}.weight"]]})
    rewrite(folder, tensors, config.to_dict())
    return {name: x.weight.float() for name, x in linear_layers(AutoModelForCausalLM.from_pretrained(folder)).items()}


def rewrite(folder, tensors, quantization):
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def modelopt(source, folder, preset):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(source)
    quantization.quantize(model, getattr(quantization, preset), lambda model: model(SAMPLES))
    shapes = {name: layer.weight.shape for name, layer in linear_layers(model).items()}
    export_hf_checkpoint(model, export_dir=folder)
    tensors, restored = load_file(folder / "model.safetensors"), {}
    for name, shape in shapes.items():
        codes, scales, outer = (tensors.get(f"{name}.weight{part}") for part in ("", "_scale", "_scale_2"))
        restored[name] = (
            codes.float() * scales.reshape(-1, 1)
            if outer is None
            else NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scales, double_scale=outer, block_sizes={-1: 16}
            )
        )
    return restored


def autoawq(source, folder, _):
    """Its search for scales needs an older `transformers`, so its rounding and its packing are called directly."""
    pytest.importorskip("awq")
    from types import SimpleNamespace

    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, restored = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16), {}
    settings = SimpleNamespace(group_size=128, zero_point=True, w_bit=4)
    for name, layer in linear_layers(model).items():
        layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, layer.weight.data)
        packed = WQLinear_GEMM.from_linear(layer, 4, 128, False, scales.T.contiguous(), zeros.T.contiguous())
        restored[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 128).T
        model.set_submodule(name, packed)
    model.save_pretrained(folder)
    rewrite(folder, model.state_dict(), AwqConfig().to_transformers_dict())
    return restored


def gptqmodel(source, folder, settings):
    library = pytest.importorskip("gptqmodel")

    model = library.GPTQModel.load(
        str(source), library.QuantizeConfig(**settings, desc_act=False, device="cpu", offload_to_disk=False)
    )
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in SAMPLES.tolist()])
    model.save(str(folder))
    loaded = library.GPTQModel.load(str(folder), device="cpu", backend=library.BACKEND.TORCH).model
    return {name: layer.dequantize_weight().T.float() for name, layer in linear_layers(loaded).items()}

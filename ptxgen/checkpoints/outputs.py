"""What `quantize` writes for each scheme: a convention of the table, and the configuration that announces it."""

from typing import Any

from attrs import frozen

from ptxgen.checkpoints.container import Entry
from ptxgen.checkpoints.conventions import Convention, formats_of
from ptxgen.formats.schemes import SCHEMES, Scheme


@frozen
class Output:
    preset: str
    convention: Convention
    settings: dict[str, Any]

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.preset].but(layout="plain", recipe="compressed-tensors")

    def entries(self, name: str, weight: Entry) -> dict[str, Entry]:
        """Return the tensors that stand for a weight, by name: its codes, its scales and any tensor scale."""
        scheme, shape, convention = self.scheme, weight.shape, self.convention
        scale = weight.dtype if weight.dtype == "BF16" and scheme.scale == "f32" else convention.scale_dtypes[0]
        found = {
            "codes": Entry(convention.code_dtypes[0], scheme.data_shape(shape)),
            "scales": Entry(scale, (1,) if scheme.granularity == (None, None) else scheme.scale_shape(shape)),
            "tensor_scale": Entry("F32", (1,)),
        }
        return {part: found[role] for role, part in convention.names(name).items() if role in found}

    def config(self, ignored: list[str]) -> dict[str, Any]:
        """Return the `quantization_config` of a model whose `ignored` layers stay as they are."""
        method, named = self.convention.method, self.convention.format
        if method == "fp8":
            return {"quant_method": method, **self.settings, "modules_to_not_convert": ignored}
        weights = {"num_bits": self.scheme.values.bits, "type": "float", "symmetric": True, "dynamic": False}
        group = {"targets": ["Linear"], "format": named, "weights": weights | self.settings}
        return {
            "quant_method": method,
            "format": named,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group | {"input_activations": None, "output_activations": None}},
            "ignore": ignored,
        }


_FORMATS = formats_of("compressed-tensors")
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NVFP4 = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
OUTPUTS = {
    preset: Output(preset, _FORMATS[named], settings)
    for preset, named, settings in (
        ("nvfp4", "nvfp4-pack-quantized", _NVFP4),
        ("mxfp4", "mxfp4-pack-quantized", _MX),
        ("mxfp8", "mxfp8-quantized", _MX),
        ("fp8", "float-quantized", {"strategy": "tensor"}),
        ("fp8_token", "float-quantized", {"strategy": "channel"}),
        ("fp8_block", "float-quantized", {"strategy": "block", "block_structure": [128, 128]}),
    )
}
_QWEN3 = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
WITH_EXPERTS = {name: output for name, output in OUTPUTS.items() if name != "mxfp8"} | {
    "fp8_block": Output("fp8_block", formats_of("fp8")["blocks"], _QWEN3)
}
"""For a mixture of experts. `transformers` cannot load experts in compressed-tensors' fp8 with groups or blocks."""

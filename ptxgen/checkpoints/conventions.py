"""How compressed-tensors names and describes quantised weights."""

from typing import Any

from attrs import frozen

from ptxgen.checkpoints.container import Entry
from ptxgen.formats.schemes import SCHEMES, Scheme


@frozen
class Convention:
    preset: str
    format: str
    settings: dict[str, Any]

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.preset].but(layout="plain", recipe="compressed-tensors")

    def entries(self, weight: Entry) -> dict[str, Entry]:
        """What stands for a weight, by the last part of its name: the data, the scales, the inverse tensor scale."""
        scheme, shape = self.scheme, weight.shape
        data = Entry.of("u8" if scheme.store == "pairs" else scheme, scheme.data_shape(shape))
        scale = {"ue8m0": "u8", "f32": "bf16" if weight.dtype == "BF16" else "f32"}.get(scheme.scale, scheme.scale)
        scales = Entry.of(scale, (1,) if scheme.granularity == (None, None) else scheme.scale_shape(shape))
        found = {"weight_packed" if scheme.store == "pairs" else "weight": data, "weight_scale": scales}
        return found | ({"weight_global_scale": Entry.of("f32", (1,))} if scheme.two_level else {})

    def config(self, ignored: list[str]) -> dict[str, Any]:
        weights = {"num_bits": self.scheme.values.bits, "type": "float", "symmetric": True, "dynamic": False}
        group = {"targets": ["Linear"], "format": self.format, "weights": weights | self.settings}
        return {
            "quant_method": "compressed-tensors",
            "format": self.format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group | {"input_activations": None, "output_activations": None}},
            "ignore": ignored,
        }


_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NVFP4 = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
CONVENTIONS = {
    each.preset: each
    for each in (
        Convention("nvfp4", "nvfp4-pack-quantized", _NVFP4),
        Convention("mxfp4", "mxfp4-pack-quantized", _MX),
        Convention("mxfp8", "mxfp8-quantized", _MX),
        Convention("fp8", "float-quantized", {"strategy": "tensor"}),
        Convention("fp8_token", "float-quantized", {"strategy": "channel"}),
        Convention("fp8_block", "float-quantized", {"strategy": "block", "block_structure": [128, 128]}),
    )
}

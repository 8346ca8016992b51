"""The table of checkpoint conventions: what each producer calls the tensors that stand for a quantised weight."""

from attrs import evolve, frozen

from ptxgen.checkpoints import packings
from ptxgen.checkpoints.packings import Packing

FLOATS = "F32", "BF16", "F16"
_BYTES, _POWERS = ("U8", "F4"), ("U8", "F8_E8M0")


@frozen
class Convention:
    """One way to store a weight. In the names, `{weight}` is the weight's own name and `{layer}` that of its layer."""

    method: str
    """The `quant_method` of the model's configuration."""
    format: str
    """The producer's own name for it."""
    value: str
    """A scheme's value type. It is empty for packed integers, whose width the configuration gives."""
    code_dtypes: tuple[str, ...]
    scale_dtypes: tuple[str, ...] = FLOATS
    preset: str = ""
    """The scheme, where there is only one. Otherwise the configuration and the scales' shape give the groups."""
    codes: str = "{weight}"
    scales: str = "{weight}_scale"
    zeros: str = ""
    tensor_scale: str = ""
    input_scale: str = "{layer}.input_scale"
    inverts: bool = False
    """Whether the tensor scale and the input's scale are stored as their inverses."""
    shape: str = ""
    column_groups: str = ""
    """The tensor that gives each column's group."""
    packing: Packing = packings.AS_OURS
    stacks: bool = False
    """Whether a weight may be a stack of experts, whose name does not end in `.weight`."""

    def names(self, weight: str) -> dict[str, str]:
        """Return the name of each tensor that may stand for `weight`, by its field here."""
        roles = "codes", "scales", "zeros", "tensor_scale", "input_scale", "shape", "column_groups"
        layer = weight.removesuffix(".weight")
        return {role: name.format(weight=weight, layer=layer) for role in roles if (name := getattr(self, role))}

    def weight_of(self, tensor: str) -> str | None:
        """Return the name of the weight whose scales `tensor` would be, if it would be any's."""
        stem, ending = self.scales.split("}")
        weight = tensor.removesuffix(ending) + ".weight" * (stem == "{layer")
        return weight if tensor.endswith(ending) and (self.stacks or weight.endswith(".weight")) else None


_CT, _PACKED, _E4M3 = "compressed-tensors", "{weight}_packed", ("F8_E4M3",)
_CT_INTEGERS = Convention(_CT, "int-quantized", "q8f", ("I8",), zeros="{weight}_zero_point")
_AWQ = Convention(
    "awq",
    "gemm",
    "",
    ("I32",),
    codes="{layer}.qweight",
    scales="{layer}.scales",
    zeros="{layer}.qzeros",
    packing=packings.AWQ,
)
_GPTQ = evolve(_AWQ, method="gptq", column_groups="{layer}.g_idx")

CONVENTIONS = (
    Convention(
        _CT,
        "nvfp4-pack-quantized",
        "e2m1",
        _BYTES,
        _E4M3,
        "nvfp4",
        codes=_PACKED,
        tensor_scale="{weight}_global_scale",
        input_scale="{layer}.input_global_scale",
        inverts=True,
    ),
    Convention(_CT, "mxfp4-pack-quantized", "e2m1", _BYTES, _POWERS, "mxfp4", codes=_PACKED),
    Convention(_CT, "mxfp8-quantized", "e4m3", _E4M3, _POWERS, "mxfp8"),
    Convention(_CT, "float-quantized", "e4m3", _E4M3),
    _CT_INTEGERS,
    evolve(
        _CT_INTEGERS,
        format="pack-quantized",
        value="",
        code_dtypes=("I32",),
        codes=_PACKED,
        shape="{weight}_shape",
        column_groups="{weight}_g_idx",
        packing=packings.COMPRESSED_TENSORS,
    ),
    Convention("modelopt", "NVFP4", "e2m1", _BYTES, _E4M3, "nvfp4", tensor_scale="{weight}_scale_2"),
    Convention("modelopt", "FP8", "e4m3", _E4M3),
    Convention("fp8", "blocks", "e4m3", _E4M3, (*FLOATS, *_POWERS), scales="{weight}_scale_inv", stacks=True),
    Convention("fp8", "tensors", "e4m3", _E4M3),
    Convention(
        "mxfp4",
        "blocks",
        "e2m1",
        _BYTES,
        _POWERS,
        "mxfp4",
        codes="{weight}_blocks",
        scales="{weight}_scales",
        stacks=True,
    ),
    _AWQ,
    evolve(_GPTQ, format="gptq", packing=packings.GPTQ),
    evolve(_GPTQ, format="gptq_v2", packing=packings.GPTQ_V2),
)


def formats_of(method: str) -> dict[str, Convention]:
    """Return a producer's conventions by its names for them."""
    return {each.format: each for each in CONVENTIONS if each.method == method}

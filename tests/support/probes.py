"""An instance of each row of the instruction table, to hand to ptxas and to the simulator."""

from ptxgen.isa.operands import Either, LabelName, Memory, Value, Values, VariableName
from ptxgen.isa.table import table
from ptxgen.isa.types import raw

VARIANTS = [variant for variants in table().values() for variant in variants]

_ADDRESSES = {"global": "[%b64_0]", "shared": "[tile]", "param": "[blob]"}
_HEAD = """.version {version}
.target {target}
.address_size 64
.visible .entry probe(.param .align 16 .b8 blob[16]) {{
.reg .pred %pred_<4>; .reg .b8 %b8_<4>; .reg .b16 %b16_<4>; .reg .b32 %b32_<4>; .reg .b64 %b64_<4>;
.shared .align 16 .b8 tile[16];
"""
FIRST_LINE = _HEAD.count("\n") + 1


def _operand(slot, number=0):
    match slot:
        case Value() if slot.allowed or slot.constant_only:
            return str(slot.allowed[0] if slot.allowed else 0)
        case Value():
            return f"%{raw(slot.type)}_{number}"
        case Values(items):
            return "{" + ", ".join(_operand(item, n) for n, item in enumerate(items)) + "}"
        case Either(items):
            return "|".join(_operand(item, n) for n, item in enumerate(items))
        case Memory(space):
            return _ADDRESSES[space]
        case VariableName():
            return "tile"
        case LabelName():
            return "end"


def instance(variant):
    return f"{variant.spelling} {', '.join(_operand(slot) for slot in variant.slots.values())};"


def probe(lines, target, version="9.5"):
    """A module with one instruction per line, from FIRST_LINE on."""
    return _HEAD.format(version=version, target=target) + "\n".join(lines) + "\nend:\nret;\n}\n"

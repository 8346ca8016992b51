"""PTX's register types. Each is a class, so that `Reg[f32]` means something to a type checker."""

from typing import ClassVar, Literal

Kind = Literal["pred", "bits", "unsigned", "signed", "float"]

TYPES: dict[str, "type[Scalar]"] = {}


class _Named(type):
    def __repr__(cls) -> str:
        return cls.__name__


class Scalar(metaclass=_Named):
    kind: ClassVar[Kind]
    bits: ClassVar[int]

    def __init_subclass__(cls, kind: Kind, bits: int) -> None:
        cls.kind, cls.bits = kind, bits
        TYPES[cls.__name__] = cls


Type = type[Scalar]


# fmt: off
class pred(Scalar, kind="pred", bits=1): ...
class b8(Scalar, kind="bits", bits=8): ...
class b16(Scalar, kind="bits", bits=16): ...
class b32(Scalar, kind="bits", bits=32): ...
class b64(Scalar, kind="bits", bits=64): ...
class u8(Scalar, kind="unsigned", bits=8): ...
class u16(Scalar, kind="unsigned", bits=16): ...
class u32(Scalar, kind="unsigned", bits=32): ...
class u64(Scalar, kind="unsigned", bits=64): ...
class s8(Scalar, kind="signed", bits=8): ...
class s16(Scalar, kind="signed", bits=16): ...
class s32(Scalar, kind="signed", bits=32): ...
class s64(Scalar, kind="signed", bits=64): ...
class f16(Scalar, kind="float", bits=16): ...
class bf16(Scalar, kind="float", bits=16): ...
class f16x2(Scalar, kind="float", bits=32): ...
class bf16x2(Scalar, kind="float", bits=32): ...
class f32(Scalar, kind="float", bits=32): ...
class f64(Scalar, kind="float", bits=64): ...
# fmt: on


_SIZED: dict[tuple[Kind, int], Type] = {(t.kind, t.bits): t for t in TYPES.values() if t.kind != "float"}


def sized(kind: Kind, bits: int) -> Type:
    """The integer or bit type of a width."""
    return _SIZED[kind, bits]


def raw(type_: Type) -> Type:
    """The untyped register that holds a value of this type."""
    return pred if type_ is pred else sized("bits", type_.bits)


def plain(type_: Type) -> Type:
    """The type that `ld`, `st`, `mov` and `selp` spell: half-precision values move as bits."""
    return raw(type_) if type_ in (f16, bf16, f16x2, bf16x2) else type_


def is_integer(type_: Type) -> bool:
    return type_.kind in ("unsigned", "signed")


def integer_range(type_: Type) -> range:
    """The Python integers that a type holds. Bit types take both readings."""
    half = 1 << (type_.bits - 1)
    return range(0 if type_.kind in ("unsigned", "pred") else -half, half if type_.kind == "signed" else 2 * half)


def fits(register: Type, operand: Type, *, or_wider: bool = False) -> bool:
    """PTX's rule for a register in an operand's place. `ld`, `st` and `cvt` also take wider registers."""
    if register is operand:
        return True
    if register.bits != operand.bits and not (or_wider and register.bits > operand.bits):
        return False
    return "bits" in (register.kind, operand.kind) or (is_integer(register) and is_integer(operand))


def _special_registers() -> dict[str, Type]:
    vectors = "tid ntid ctaid nctaid clusterid nclusterid cluster_ctaid cluster_nctaid"
    words = (
        "laneid warpid nwarpid smid nsmid lanemask_eq lanemask_le lanemask_lt lanemask_ge lanemask_gt clock clock_hi "
        "globaltimer_lo globaltimer_hi cluster_ctarank cluster_nctarank total_smem_size dynamic_smem_size "
        "aggr_smem_size"
    )
    names = [f"{vector}.{axis}" for vector in vectors.split() for axis in "xyz"] + words.split()
    names += [f"envreg{i}" for i in range(32)] + [f"pm{i}" for i in range(8)]
    names += [f"reserved_smem_offset_{end}" for end in ("begin", "end", "cap", "0", "1")]
    wide = ["clock64", "globaltimer", "gridid", "current_graph_exec", *(f"pm{i}_64" for i in range(8))]
    registers: dict[str, Type] = {"WARP_SZ": u32, "%is_explicit_cluster": pred}
    return registers | {f"%{name}": u32 for name in names} | {f"%{name}": u64 for name in wide}


SPECIAL_REGISTERS = _special_registers()

"""Choices and operand lists that several chapters share."""

SIGNED = "s16|s32|s64"
UNSIGNED = "u16|u32|u64"
INTEGER = f"{SIGNED}|{UNSIGNED}"
BITS = "b16|b32|b64"

ROUND = "rn|rz|rm|rp"
SCOPE = "cta|cluster|gpu|sys"
SHARED = "shared|shared::cta"
PREFETCH = "[.L2::64B|L2::128B|L2::256B]"
HINT = "[.L2::cache_hint]"
POLICY = "policy:u64?L2::cache_hint"
COMPLETE_TX = "mbarrier::complete_tx::bytes"
CTA_GROUP = "cta_group::1|cta_group::2"

UNARY = "d:T = a:T"
BINARY = "d:T = a:T, b:T"
TERNARY = "d:T = a:T, b:T, c:T"

UNLISTED = "ptxas takes this form; the manual does not list it."

"""Every row of the table runs. What each gives is tested elsewhere; here none may be refused or crash."""

import pytest
from support.probes import FORMS, operands, probe, sample

from ptxgen import TARGETS, Simulator
from ptxgen.errors import KernelFault
from ptxgen.isa.operands import Memory, Tensor

ADDRESSES = {"global": "[room]", "generic": "[room]", "const": "[small]", "local": "[own]", "param": None}
ADDRESSES["tmem"] = "[%b32_0]"
VARIABLES = """.global .align 128 .b8 room[65536]; .const .align 128 .b8 small[128];
.visible .entry probe(.param .align 16 .b8 blob[16]) {
.shared .align 1024 .b8 big[40000]; .local .align 32 .b8 own[32];"""


def statement(variant):
    texts = operands(variant)
    for position, (name, slot) in enumerate(variant.slots.items() if variant.name != "call" else ()):
        if isinstance(slot, Memory):
            shared = "[big+8]" if name == "mbarrier" else "[big+1024]"
            generic = "mbarrier" in variant.sources or "matrix" in variant.name or variant.name == "st.bulk"
            on_chip = f"[%b64_6+{shared[5:-1]}]" if generic else "[room]"
            texts[position] = (
                on_chip if slot.space == "generic" else ADDRESSES.get(slot.space, shared) or texts[position]
            )
        elif name in ("members", "threads", "size", "stride") and not texts[position].isdigit():
            texts[position] = {"members": "-1", "threads": "128"}.get(name, texts[position])
    return f"{variant.spelling} {', '.join(texts)};"


def is_simulated(variant):
    return not any(word.startswith("im2col::w") for word in variant.qualifiers) or "prefetch" in variant.name


@pytest.mark.parametrize("sanitize", [False, True])
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.full)])
def test_every_row_runs(whole, sanitize):
    zeros = " ".join(f"mov.b{bits} %b{bits}_{n}, 0;" for bits in (32, 64) for n in range(6))
    descriptor = f"mov.b64 %b64_0, {0x10_0008_0040};"
    faulted, count = set(), 0
    for form in FORMS:
        variants = list(filter(is_simulated, sample(form)))
        for variant in variants if whole else variants[:1] + variants[-1:]:
            target = next(filter(variant.needs.met_by, TARGETS))
            start = "mbarrier.init.shared.b64 [big+8], 1000; bar.sync 0;" * ("mbarrier" in variant.sources)
            start += descriptor * variant.name.startswith("wgmma")
            text = probe([f"{zeros} cvta.shared.u64 %b64_6, big; {start}", statement(variant)], target)
            text = text.replace(".visible .entry probe(.param .align 16 .b8 blob[16]) .maxnreg 255 {", VARIABLES)
            function, count = Simulator(target, sanitize=sanitize, max_steps=99).load(text), count + 1
            try:
                function.launch(bytes(16), grid=1, block=128)
            except KernelFault:  # No tensor map is made here, and no tensor memory allocated.
                if "tcgen05" not in variant.name and not any(isinstance(s, Tensor) for s in variant.sources.values()):
                    faulted.add(variant.name)
    assert count > 1000
    assert sanitize or faulted <= {"trap", "brkpt", "brx.idx", "barrier.cluster.wait"}

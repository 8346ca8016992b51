"""The constants of the speed model. None was measured here."""

from typing import Any

from attrs import evolve, frozen

from ptxgen.errors import unknown
from ptxgen.isa.targets import Target, get_target


@frozen(cache_hash=True)
class Chip:
    """Rates are dense peaks at the boost clock, in 10^12 operations a second, with sums in 32 bits."""

    name: str
    target: Target
    sms: int
    gigahertz: float
    memory_gb_per_s: float
    l2_megabytes: float
    half_rate: float
    int8_rate: float
    fp8_rate: float
    """Where there is no such MMA, that of the 16-bit ones that stand in for it."""
    fp4_rate: float
    source: str
    l2_bytes_per_clock: float = 24
    """Assumed, for each SM while all of them load."""
    warp_mma_part: float = 1
    """The part of those rates that `mma.sync` reaches."""

    def with_sms(self, sms: int) -> "Chip":
        """A smaller or larger chip of the same design."""
        rates = "memory_gb_per_s", "half_rate", "int8_rate", "fp8_rate", "fp4_rate"
        return evolve(self, sms=sms, **{name: getattr(self, name) * sms / self.sms for name in rates})


# name: SMs, GHz, memory in GB/s, L2 in MiB, the rates of 16 bits, int8, fp8 and fp4; the source.
# The H100's L2 rate is what its reported bf16 GEMMs without clusters need, and vLLM's PR 7174 reports the 0.75.
# The B200's clock follows from its rates, and its last two figures are assumed.
_ROWS: dict[str, tuple[Any, ...]] = {
    "a100": (108, 1.410, 2039, 40, 312, 624, 312, 312, "NVIDIA's figures for the A100 SXM of 80 GB"),
    "rtx3090": (82, 1.695, 936, 6, 71, 284, 71, 71, "NVIDIA's figures for GA102"),
    "rtx4090": (128, 2.520, 1008, 72, 165.2, 660.6, 330.3, 165.2, "NVIDIA's figures for AD102"),
    "h100": (132, 1.830, 3352, 50, 989.4, 1978.9, 1978.9, 989.4, "NVIDIA's figures for the H100 SXM5", 48, 0.75),
    "b200": (148, 1.856, 8000, 126, 2250, 4500, 4500, 9000, "NVIDIA's figures for the HGX B200", 48, 0.25),
    "rtx5090": (170, 2.407, 1792, 96, 209.5, 838, 838, 1676, "NVIDIA's figures for GB202; fp8 as block-scaled"),
}
CHIPS = {name: Chip(name, get_target(name), *row) for name, row in _ROWS.items()}

SHARED_BYTES_PER_CLOCK = 128
"""Of an SM: 32 banks of 4 bytes, as the CUDA programming guide has it."""
SM_BYTES_PER_CLOCK = 64
"""Assumed, between one SM and L2."""
FMAS_PER_CLOCK = 128
"""Of an SM in f32, as the CUDA programming guide has it from sm_86 on."""
UNPACKED_PER_CLOCK = 24
"""Assumed: the weights that an SM widens to 16 bits, at three to four instructions each, most at half rate."""
LATENCY_MICROSECONDS = 0.6
"""Assumed, of a load from memory."""
UNHIDDEN_PART = 0.1
"""Assumed: how much of the times that do not bind adds to the one that does."""


def get_chip(name: str) -> Chip:
    key = "".join(filter(str.isalnum, name.lower()))
    if key not in CHIPS:
        raise unknown("GPU of the model", name, CHIPS)
    return CHIPS[key]


def nearest_chip(target: Target) -> Chip:
    """The figures of the latest that is no later than the target, for that target."""
    chips = list(CHIPS.values())
    return evolve(next((chip for chip in reversed(chips) if chip.target.sm <= target.sm), chips[0]), target=target)

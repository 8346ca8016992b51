"""Figures of some GPUs, for the speed model. They are published or assumed, and none was measured by this project."""

from typing import Any

from attrs import evolve, frozen

from ptxgen.errors import unknown
from ptxgen.isa.targets import Target, get_target


@frozen(cache_hash=True)
class Chip:
    """One GPU's figures.

    Rates are dense peaks at the boost clock with 32-bit accumulators, in 10^12 operations a second.
    """

    name: str
    target: Target
    sms: int
    gigahertz: float
    memory_gb_per_s: float
    l2_megabytes: float
    half_rate: float
    int8_rate: float
    fp8_rate: float
    """The rate in fp8 or, on a chip without an fp8 MMA, that of the 16-bit MMAs that replace it."""
    fp4_rate: float
    source: str
    l2_bytes_per_clock: float = 24
    """The assumed bandwidth of L2 for each SM, while all SMs load."""
    warp_mma_part: float = 1
    """The fraction of the peak rates that `mma.sync` reaches."""

    def with_sms(self, sms: int) -> "Chip":
        """Return a chip of the same design with another number of SMs."""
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
"""The bandwidth of an SM's shared memory: 32 banks of 4 bytes, as in the CUDA programming guide."""
SM_BYTES_PER_CLOCK = 64
"""The assumed bandwidth between one SM and L2."""
FMAS_PER_CLOCK = 128
"""The f32 multiply-adds of one SM, as the CUDA programming guide gives them from sm_86 on."""
UNPACKED_PER_CLOCK = 24
"""Assumed: the weights that an SM widens to 16 bits, at three to four instructions each, most at half rate."""
LATENCY_MICROSECONDS = 0.6
"""The assumed latency of a load from memory."""
UNHIDDEN_PART = 0.1
"""The assumed fraction of the other resources' times that adds to the time of the slowest one."""


def get_chip(name: str) -> Chip:
    key = "".join(filter(str.isalnum, name.lower()))
    if key not in CHIPS:
        raise unknown("GPU of the model", name, CHIPS)
    return CHIPS[key]


def nearest_chip(target: Target) -> Chip:
    """Return the figures of the newest known chip that is no newer than the target, relabelled for that target."""
    chips = list(CHIPS.values())
    return evolve(next((chip for chip in reversed(chips) if chip.target.sm <= target.sm), chips[0]), target=target)

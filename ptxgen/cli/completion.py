"""Shell completions for the commands' arguments."""

from ptxgen.isa.gpus import GPUS
from ptxgen.isa.targets import TARGETS


def target_names() -> list[str]:
    return [*(target.name for target in TARGETS), *GPUS]


def device_names() -> list[str]:
    return ["cuda", "sim", *(f"sim:{target}" for target in TARGETS)]


def kernel_names() -> list[str]:
    from ptxgen.kernels import CATALOGUE  # --help can do without it.

    return list(CATALOGUE)

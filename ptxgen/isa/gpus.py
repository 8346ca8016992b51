"""The compute capability of GPUs, by the names that they are sold under."""

import re

_MODELS = {
    75: "t4 gtx1650 gtx1660 rtx2060 rtx2070 rtx2080 titanrtx",
    80: "a30 a100 a800",
    86: "a2 a10 a10g a16 a40 rtx3050 rtx3060 rtx3070 rtx3080 rtx3090 rtxa2000 rtxa4000 rtxa5000 rtxa6000",
    87: "orin",
    89: "l4 l20 l40 l40s rtx4050 rtx4060 rtx4070 rtx4080 rtx4090 rtx4000ada rtx5000ada rtx6000ada",
    90: "h20 h100 h200 h800 gh200",
    100: "b100 b200 gb200",
    103: "b300 gb300",
    110: "thor",
    120: "rtx5050 rtx5060 rtx5070 rtx5080 rtx5090 rtxpro4000 rtxpro5000 rtxpro6000",
    121: "gb10 dgxspark",
}
GPUS = {model: sm for sm, models in _MODELS.items() for model in models.split()}

_BRANDS = "nvidia|geforce|tesla|jetson|agx"
_EDITIONS = (
    r"ti|super|d|laptop|gpu|maxq|generation|blackwell|workstation|server|edition|"
    r"sxm[2-6]?|pcie|nvl|hbm\de?|[1-9]\d{0,2}gb"
)
_NAME = re.compile(rf"(?:{_BRANDS})*({'|'.join(sorted(GPUS, key=len, reverse=True))})(?:{_EDITIONS})*")


def capability_of(name: str) -> int | None:
    """Return a GPU's compute capability. `name`, in lower case and without spaces, may be as long as nvidia-smi's."""
    found = _NAME.fullmatch(name) if len(name) < 80 else None
    return GPUS[found[1]] if found else None

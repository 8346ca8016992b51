"""`ptxgen doctor`."""

import json

from ptxgen.cli.resolve import AsJson


def doctor(as_json: AsJson = False) -> None:
    """Show the driver, the GPUs with their targets and features, and the tools that were found."""
    from ptxgen.diagnostics.machine import survey
    from ptxgen.toolchain.cache import cache_folder
    from ptxgen.toolchain.tools import find_tool

    found = survey()
    found["cache"] = str(cache_folder())
    for name, tool in found["tools"].items():
        tool |= {"path": path} if name != "nvjitlink" and (path := find_tool(name)) else {}
    if as_json:
        print(json.dumps(found, indent=2))
        return

    def row(name: str, text: str) -> None:
        print(f"{name:<11}{text}")

    row("System", "; ".join([found["system"], *(f"{name} {version}" for name, version in found["packages"].items())]))
    driver = found["driver"]
    row("Driver", driver.get("problem") or f"For CUDA {driver['cuda']}; it compiles PTX up to {driver['newest_ptx']}")
    for gpu in found["gpus"]:
        summary = "{name}, {target}, {multiprocessors} SMs, {gib:.1f} GiB, {shared_per_block} shared bytes a block"
        row(gpu["device"], gpu.get("problem") or summary.format(**gpu, gib=gpu["memory"] / 2**30))
        for feature in gpu.get("features", []):
            row("", f"has {feature}")
    if not any("target" in gpu for gpu in found["gpus"]):
        row("GPU", "None that ptxgen can use, so kernels run on the CPU simulator")
    for name, tool in found["tools"].items():
        row(
            name,
            tool.get("problem")
            or ", ".join(filter(None, [tool.get("cuda") and f"CUDA {tool['cuda']}", tool.get("path")])),
        )
    row("Cache", found["cache"])

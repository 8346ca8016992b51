"""How many blocks fit on an SM. A test compares this with NVIDIA's cuda_occupancy.h."""

from ptxgen.isa.targets import WARP_SIZE, Target

_REGISTERS, _SCHEDULERS = 64 << 10, 4
_CARVE_OUTS = (0, 8, 16, 32, 64, 100, 132, 164, 196, 228)


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit


def warps_by_registers(registers: int) -> int:
    """Return how many warps an SM's registers hold. Each of its four schedulers has its own quarter of them."""
    return _REGISTERS // _SCHEDULERS // _round_up(max(1, registers) * WARP_SIZE, 256) * _SCHEDULERS


def resident_blocks(target: Target, registers: int, threads: int, shared: int, carve_out: int | None = None) -> int:
    """Return how many blocks fit on an SM at once.

    `shared` is a block's static plus dynamic bytes. `carve_out` is the percentage of the SM's shared memory that is
    preferred to L1 cache.
    """
    reserved, unit, least = (1024, 128, 0) if target.sm >= 80 else (0, 256, 32)
    warps, each, whole = -(-threads // WARP_SIZE), _round_up(shared + reserved, unit), target.max_shared + reserved
    wanted = max(each, whole if carve_out is None else whole * carve_out // 100, least << 10)
    available = min([size << 10 for size in _CARVE_OUTS if size << 10 >= wanted] + [whole])
    by_shared = available // each if each else target.blocks_per_sm
    by_warps = min(target.threads_per_sm // WARP_SIZE, warps_by_registers(registers)) // warps
    return min(target.blocks_per_sm, by_warps, by_shared)

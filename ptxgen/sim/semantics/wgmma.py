"""`wgmma`. The product is made at once, but its operands in shared memory are held until it is waited for."""

from typing import Any

import numpy as np

from ptxgen.isa.forms import Variant
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.memory import Place
from ptxgen.sim.semantics import fragments
from ptxgen.sim.semantics.async_copy import Queue
from ptxgen.sim.semantics.base import Factory
from ptxgen.sim.semantics.tensor_cores import Operand
from ptxgen.sim.semantics.warps import WARPGROUP, warpgroups
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array
from ptxgen.sim.tensor_map import swizzle

_CHUNK = 16
_SPANS = np.array([16, 128, 64, 32])


class _Reads(Queue[Place]):
    pass


def _leaders(batch: Batch) -> Array:
    """Return the first lane of each warpgroup that runs this step, and refuse a partial warpgroup."""
    lanes = batch.active_lanes()
    teams = batch.unit(warpgroups)[lanes]
    if (partial := np.bincount(teams)[teams] != WARPGROUP).any():
        raise LaneFault(
            lanes[partial.argmax()], "runs this with part of its warpgroup; all 128 threads must take part."
        )
    return lanes[::WARPGROUP]


def _matrix(batch: Batch, leaders: Array, descriptors: Array, rows: int, depth: int, *, transposed: bool) -> Array:
    """Read a matrix that is `depth` bytes deep from shared memory, as [warpgroup, row, byte along K]."""
    if (unlike := batch.pick(descriptors) != np.repeat(descriptors[leaders], WARPGROUP)).any():
        raise LaneFault(batch.active_lanes()[unlike.argmax()], "has another matrix descriptor than its warpgroup.")
    fields = descriptors[leaders].view(np.int64)[:, None, None]
    start, leading, stride = ((fields >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = _SPANS[fields >> 62 & 3]
    # Memory holds lines of chunks, eight lines to an atom. They run along K, or if transposed along the rows.
    lines, chunks = (depth // 2, rows // 8) if transposed else (rows, depth // _CHUNK)
    line, chunk = np.arange(lines)[:, None], np.arange(chunks)
    if transposed:
        leading, stride = np.where(span == _CHUNK, stride, leading), np.where(span == _CHUNK, leading, stride)
    atom, within = np.divmod(chunk * _CHUNK, span)
    addresses = swizzle(start + line % 8 * span + line // 8 * stride + atom * leading + within, span, fields >> 49 & 7)
    data, place = batch.memory.hold(np.repeat(leaders, lines * chunks), addresses.ravel().astype(np.uint32), _CHUNK)
    batch.unit(_Reads).add(place)
    data = data.reshape(len(leaders), lines, -1)
    return data.view(np.uint16).swapaxes(1, 2).copy().view(np.uint8) if transposed else data


def _mma(variant: Variant) -> Compute:
    (m, n, k), (_, a_type, b_type) = fragments.shape_of(variant), fragments.type_names(variant)
    depth, names = k * fragments.BITS.get(b_type, 8) // 8, list(variant.slots)

    def run(batch: Batch, *sources: Any) -> list[Array]:
        given, leaders = dict(zip(names, sources, strict=True)), _leaders(batch)
        flags = {
            name: int(given[name][0])
            for name in ("trans_a", "trans_b", "scale_a", "scale_b", "selector")
            if name in given
        }
        if isinstance(given["a"], list):
            a = fragments.operand_bytes([batch.pick(register) for register in given["a"]], 2)
        else:
            a = _matrix(batch, leaders, given["a"], m, 32, transposed=bool(flags.get("trans_a"))).reshape(-1, 16, 32)
        if "metadata" in given:
            a = fragments.spread_sparse(a, batch.pick(given["metadata"]), flags["selector"], a_type)
        b = _matrix(batch, leaders, given["b"], n, depth, transposed=bool(flags.get("trans_b")))
        left = fragments.values_of(a, a_type).reshape(-1, m, k) * flags.get("scale_a", 1) * flags.get("scale_b", 1)
        c = [batch.pick(register) for register in given["d"]]
        if not (keeps := batch.pick(given["scale_d"])).all():
            c = [np.where(keeps, register, 0) for register in c]
        operands = Operand(left, a_type), Operand(fragments.values_of(b, b_type), b_type)
        return [batch.spread(register) for register in fragments.multiply_add(batch.launch, variant, *operands, c)]

    return run


def _fence(batch: Batch) -> None:
    _leaders(batch)


def _commit(batch: Batch) -> None:
    _leaders(batch)
    batch.unit(_Reads).commit()


def _wait(batch: Batch, pending: Array) -> None:
    _leaders(batch)
    for place in batch.unit(_Reads).finished(pending):
        batch.memory.let_go(place)
    lanes = batch.active_lanes()[::WARP_SIZE]
    batch.order.join("warpgroup", batch.unit(warpgroups)[lanes], lanes)


SEMANTICS: dict[str, Factory] = {
    **dict.fromkeys(["wgmma.mma_async", "wgmma.mma_async.sp"], _mma),
    "wgmma.fence": lambda _: _fence,
    "wgmma.commit_group": lambda _: _commit,
    "wgmma.wait_group": lambda _: _wait,
}

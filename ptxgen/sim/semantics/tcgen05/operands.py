"""What the `tcgen05` instructions share: their issuing threads, addresses, and matrices in shared memory."""

from collections.abc import Callable

import numpy as np

from ptxgen.isa.descriptors import LANE_SHIFT, DescriptorError, MatrixDescriptor
from ptxgen.isa.forms import Variant
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.sim.batch import Batch
from ptxgen.sim.faults import LaneFault
from ptxgen.sim.semantics.bulk import CHUNK, per_lane
from ptxgen.sim.spaces import in_block
from ptxgen.sim.step import Compute
from ptxgen.sim.storage import Array
from ptxgen.sim.tensor_map import swizzle
from ptxgen.sim.tensor_memory import TensorMemory

_LINE = 128


def is_pair(variant: Variant) -> bool:
    return "cta_group::2" in variant.qualifiers


def lane_and_column(address: int) -> tuple[int, int]:
    """The two parts of a tensor memory address. CUTLASS keeps a byte's offset in its top bits, which are ignored."""
    return int(address) >> LANE_SHIFT & 0x3FFF, int(address) & 0xFFFF


def same_in_warp(batch: Batch, values: Array, what: str) -> Array:
    """The value of each active warp, all of whose threads must give the same."""
    warps = batch.pick(values).reshape(-1, WARP_SIZE)
    if (unlike := warps != warps[:, :1]).any():
        raise LaneFault(batch.active_lanes()[unlike.argmax()], f"gives another {what} than the rest of its warp.")
    return warps[:, 0].astype(np.int64)


def per_issuer(variant: Variant, function: Callable[..., None]) -> Compute:
    """Calls a function with the batch, a thread, the blocks that it works on, and its sources under their names."""

    def run(batch: Batch, thread: int, **sources: object) -> None:
        blocks = batch.unit(TensorMemory).group(thread, is_pair(variant))
        if not batch.live.reshape(len(batch.blocks), -1)[blocks].any(axis=1).all():
            raise LaneFault(thread, "uses .cta_group::2 after its peer block has ended; pass a cluster barrier last.")
        function(batch, thread, blocks, **sources)

    return per_lane(variant, run)


def matrix_descriptor(thread: int, bits: int) -> MatrixDescriptor:
    try:
        return MatrixDescriptor.decode(int(bits))
    except DescriptorError as error:
        raise LaneFault(thread, f"gives the matrix descriptor {int(bits):#018x}, in which {error}.") from None


def shared_lines(
    batch: Batch, thread: int, block: int, layout: MatrixDescriptor, lines: range, width: int, *, along_k: bool = True
) -> Array:
    """[line, byte] of a matrix in a block's shared memory. A line of `width` bytes runs along K, or along M or N."""
    span, leading, stride = layout.swizzle or CHUNK, layout.leading, layout.stride
    if not along_k and not layout.swizzle:
        leading, stride = stride, leading
    line, offset = np.array(lines)[:, None], np.arange(0, width, CHUNK)
    if layout.absolute_leading:  # What does not fit in the first line of 128 bytes goes on at another address.
        room = _LINE - layout.start % _LINE
        starts = np.where(offset < room, layout.start + offset, leading + offset - room)
    else:
        starts = layout.start + offset // span * leading + offset % span
    atom_lines = 4 if layout.atomicity == 32 else 8
    addresses = starts + line % atom_lines * span + line // atom_lines * stride
    addresses = swizzle(addresses, span, layout.base_offset, layout.atomicity).ravel().astype(np.uint32)
    addresses = in_block(addresses, block % batch.launch.cluster_size)
    return batch.memory.load("shared::cluster", np.full(len(addresses), thread), addresses, CHUNK).reshape(
        len(lines), -1
    )

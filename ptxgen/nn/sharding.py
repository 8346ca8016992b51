"""A `Linear` under torch's tensor parallelism. Each process multiplies by its own shard, with that shard's scales."""

from typing import TYPE_CHECKING, Any

from ptxgen.errors import InputError
from ptxgen.nn.storage import PARTS, as_integers, local
from ptxgen.ops import tracing

if TYPE_CHECKING:
    from ptxgen.nn.linear import Linear


def shard_scales(layer: "Linear", codes: Any) -> None:
    """Cut a layer's scales as its `codes`, a `DTensor`, have been cut.

    The buffer becomes a `DTensor` that joins the processes' scales along its first axis, each in its own layout.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    mesh, held = codes.device_mesh, layer._held["weight"]
    if mesh.ndim != 1 or codes.is_meta:
        raise InputError("A quantised layer is sharded over a mesh of one axis, once its weight is loaded.")
    if not codes.placements[0].is_shard():
        return
    axis, count = codes.placements[0].dim, mesh.size()
    # As torch does with the codes, take the first process's values.
    whole = [
        distribute_tensor(getattr(layer, f"weight{ending}"), mesh, [Replicate()]).to_local().view(dtype)
        for ending, dtype in zip(PARTS[: len(held.dtypes)], held.dtypes, strict=True)
    ]
    q = tracing.from_parts(whole, held.scheme, None)
    size, unit, plain = held.shape[axis] // count, q.scheme.granularity[axis], q.with_layout("plain")
    if codes.shape[axis] % count or size % (unit or 1) or q.scheme.axis != -1:
        raise InputError(
            f"A weight of {held.shape} in {q.scheme} cannot be cut into {count} equal shards of "
            f"{('rows', 'columns')[axis]} between its words and its groups; use fewer processes or smaller groups."
        )
    scales = plain.stored_scales.chunk(count, axis)[mesh.get_local_rank()] if unit else plain.stored_scales
    parts = [codes.to_local().detach().view(held.dtypes[0]), scales.clone(), *whole[2:]]
    shard = tracing.from_parts(parts, plain.scheme.text, None).with_layout(q.scheme.layout)
    layer._held["weight"] = held._replace(scheme=shard.scheme.text, shape=shard.shape)
    layer.weight_scales = DTensor.from_local(as_integers(shard.stored_scales), mesh, [Shard(0)], run_check=False)


def forward(layer: "Linear", x: Any) -> Any:
    """Return the layer's result as a `DTensor`: sharded by its columns, or as partial sums for torch to reduce."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, (placement,) = layer.weight.device_mesh, layer.weight.placements
    last, bias = Shard(x.ndim - 1), local(layer.bias)
    if placement.is_shard(1):
        given, result, bias = last, Partial(), None if mesh.get_local_rank() else bias
    else:
        given, result = Replicate(), last if placement.is_shard() else Replicate()
    x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [given], run_check=False)
    rows = x.redistribute(placements=[given]).to_local(grad_placements=[Partial() if result is last else given])
    return DTensor.from_local(layer._product(rows, bias), mesh, [result], run_check=False)

"""One of two processes on gloo: `python two_processes.py FILE RANK`. Sharded layers give what whole ones do."""

import copy
import os
import sys

import pytest
import torch
from torch import distributed
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ptxgen import nn
from ptxgen.errors import InputError


def mlp(seed, scheme, width=256):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 32))
    model[0].weight.data *= torch.linspace(0.1, 3, width)[:, None]  # So that a scale in the wrong shard shows.
    model[2].weight.data *= torch.linspace(3, 0.1, width)
    return nn.quantize_(model, scheme)


def sharded(model):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


rank = int(sys.argv[2])
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
mesh, x = init_device_mesh("cpu", (2,)), torch.randn(3, 64, generator=torch.Generator().manual_seed(2))
for scheme in ("nvfp4", "fp8_block", "fp8", "q4f,granularity=32,scale=f16,zero_point=true"):
    whole, model = mlp(0, scheme), sharded(mlp(rank, scheme))  # The first process's values count.
    assert (model[0].quantized_weight.shape, model[2].quantized_weight.shape) == ((128, 64), (32, 128))
    torch.testing.assert_close(model(x) + 0, whole(x), atol=1e-4, rtol=1e-4)

other = sharded(mlp(5, scheme))
other.load_state_dict(copy.deepcopy(model.state_dict()))
assert torch.equal(other(x), model(x))
assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
gradients = [torch.autograd.grad(each(x.requires_grad_()).sum(), x)[0] for each in (model, whole)]
torch.testing.assert_close(*gradients, atol=0.02, rtol=0.02)
with pytest.raises(InputError, match="cannot be cut into 2 equal shards of columns"):
    sharded(mlp(0, "nvfp4", width=48))
distributed.destroy_process_group()

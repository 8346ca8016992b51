"""CUDA tensors for a CPU build of torch: tensors that answer as one would, over memory of the stand-in driver."""

import torch

from ptxgen.ops import replays


class Posing(torch.Tensor):
    is_cuda, is_cpu, __torch_function__ = True, False, torch._C._disabled_torch_function_impl

    @classmethod
    def of(cls, array, tensor):
        """The memory of `array`, with the shape, the strides and the dtype of `tensor`."""
        posing = tensor.as_subclass(cls)
        posing.array = array
        return posing

    def get_device(self):
        return 0

    def data_ptr(self):
        return self.array.address + self.element_size() * self.storage_offset()

    def detach(self):
        return self


class PosingTorch:
    """Makes `torch.empty` give such tensors for a GPU. `stream` is torch's current stream."""

    def __init__(self, gpu, monkeypatch):
        self.gpu, self.stream, empty = gpu, gpu.stream(), torch.empty

        def posing_empty(*shape, device=None, **options):
            tensor = empty(*shape, **options)
            if device is None:
                return tensor
            self.allocations.append(array := gpu.empty(tuple(tensor.shape), tensor.dtype))
            return Posing.of(array, tensor)

        self.allocations = []
        replays.forget()  # They would be those of an earlier test's driver.
        monkeypatch.setattr(torch, "empty", posing_empty)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream.handle, raising=False)

    def tensor(self, values):
        return Posing.of(self.gpu.array(values), torch.empty_like(values))

    def read(self, tensor):
        """A tensor's values, after waiting for torch's stream and no other."""
        self.gpu.copy(host := self.gpu.pinned(tensor.array.shape, tensor.array.dtype), tensor.array, self.stream)
        self.stream.synchronize()
        return host.copy()

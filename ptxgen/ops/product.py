"""A GEMM that has been chosen for a device and a shape, ready to launch."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from attrs import asdict

from ptxgen.driver.declarations import Constant
from ptxgen.kernels.gemm.arguments import arguments_of
from ptxgen.kernels.gemm.kernel import gemm_for
from ptxgen.kernels.gemm.launch import Boxes, Launch, Problem
from ptxgen.kernels.gemm.options import Options
from ptxgen.ops import tuning
from ptxgen.ops.homes import OnDevice
from ptxgen.ops.loading import for_device, loaded
from ptxgen.ops.workspace import Workspace
from ptxgen.runtime import foreign, tensor_map
from ptxgen.runtime.array import Array
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.device import Device
from ptxgen.toolchain.chips import Chip, nearest_chip
from ptxgen.toolchain.roofline import candidates

_KEPT_MAPS = 1024
_L2_PROMOTION = 128
_Maps = dict[int | None, tensor_map.EncodedMap]


def chip_of(device: Device) -> Chip:
    """The simulator stands for the whole of the nearest chip."""
    chip = nearest_chip(device.target)
    if not isinstance(device, Gpu):
        return chip
    return chip.with_sms(device._backend.context.attribute(Constant.DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT))


def encode_map(device: Device, array: object, boxes: Boxes) -> tensor_map.EncodedMap:
    read_as = boxes.dtype, boxes.shape
    return tensor_map.encode(device, array, boxes.box, boxes.swizzle, promotion=_L2_PROMOTION, read_as=read_as)


class Product:
    """A launch gives the kernel's pointers and `alpha`, to which it adds the sizes and the tensor maps."""

    def __init__(self, device: Device, chosen: Launch) -> None:
        self.device, self.chosen, plan = device, chosen, chosen.plan
        self.function = loaded(device, gemm_for(plan), **asdict(plan.options))
        self._names = [argument.name for argument in arguments_of(plan) if argument.points_to]
        self._sizes = [chosen.scalars[each.name] for each in arguments_of(plan) if each.name in chosen.scalars]
        self._needs = (chosen.partials, chosen.counters) if plan.options.split else None
        self._maps = [(self._names.index(boxes.source), boxes, _Maps()) for boxes in chosen.maps.values()]

    def room_in(self, workspace: Workspace) -> dict[str, Any]:
        """The arguments for partial sums, if it has any."""
        return dict(zip(("partials", "counters"), workspace.holding(*self._needs), strict=True)) if self._needs else {}

    def launch(self, given: Mapping[str, Any]) -> None:
        self.launch_on([given[name] for name in self._names], given.get("alpha", 1.0))

    def launch_on(self, pointers: Sequence[Any], alpha: float) -> None:
        """With the pointers in the kernel's order. On a GPU a map depends on its array's address alone."""
        maps = []
        for position, boxes, known in self._maps:
            array = pointers[position]
            address = array._value if type(array) is Array else array.data_ptr() if foreign.is_torch(array) else None
            maps.append(known.get(address) or self._encode(array, boxes, address, known))
        self.function.launch(*pointers, *self._sizes, alpha, *maps, grid=self.chosen.grid)

    def _encode(self, array: Any, boxes: Boxes, address: int | None, known: _Maps) -> tensor_map.EncodedMap:
        """One that is kept lets go of the array, which a launch passes too."""
        made = encode_map(self.device, array, boxes)
        if address and isinstance(self.device, Gpu):
            if len(known) >= _KEPT_MAPS:
                known.clear()
            known[address] = tensor_map.EncodedMap(self.device, bytes(made), None)
        return made


@lru_cache(maxsize=4096)
def product_for(device: Device, options: Options, problem: Problem) -> Product:
    """The one that was fastest when this was tuned, or else the one with the lowest modelled time."""
    with for_device(device, "matmul"):
        launches = candidates(options, problem, chip_of(device))
    return Product(device, (isinstance(device, Gpu) and tuning.recall(device, launches)) or launches[0])


def tune(device: Gpu, options: Options, problem: Problem, given: Mapping[str, Any], home: OnDevice) -> Product:
    """Time the best candidates on these arguments, unless that has been done."""
    launches = candidates(options, problem, chip_of(device))

    def prepare(launch: Launch) -> Any:
        product = Product(device, launch)
        arguments = {**given, **product.room_in(Workspace(device, home))}
        return lambda: product.launch(arguments)

    return Product(device, tuning.recall(device, launches) or tuning.measure(device, launches, prepare))

"""The fast path of a GPU launch: a function generated for the classes of one call's arguments, with no loop or call.

It accepts only values of a kind that has passed every check before, and hands all others to `Function._checked`.
"""

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ptxgen.driver.launching import Launcher
from ptxgen.runtime import foreign
from ptxgen.runtime.arguments import Slot
from ptxgen.runtime.array import Array
from ptxgen.runtime.tensor_map import EncodedMap, TorchMap

if TYPE_CHECKING:
    from ptxgen.runtime.device import Device

_SOURCE = """
def launch({parameters} *more, grid=None, stream=None, **options):
    try:
        buffer, call, current, to_current, thread = local.frame
        head, tail, attributes = configs[grid] if type(grid) is int and not options else look_up(grid, **options)
        if more or captures or not ({fits}):
            call = None
        else:
            {choose_stream}
            pack(buffer, 0, head, chosen, tail, {values})
    except MISFITS:
        call = None
    if call is None:
        arguments = (value for value in [{names} *more] if value is not ABSENT)
        return checked(*arguments, grid=grid, stream=stream, tried=launch, **options)
    if get_current(to_current) or current != ours:
        launch_anywhere(call)
    elif status := launch_kernel(*call):
        raise context.driver.error("cuLaunchKernelEx", status)
    if chosen not in busy:
        busy.add(chosen)
"""
_OUR_STREAM = "chosen = thread.stream or 0 if stream is None else stream_number(stream)"
_OWN = "{a}._kind in {a}_kinds"
_TENSOR = (
    "type({a}) is {a}_class and ({a}.dtype, {a}.get_device()) in {a}_kinds and {a}.is_contiguous() "
    "and not {a}.is_neg() and not ({a}_address := {a}.data_ptr()) & {mask}"
)
_OWN_MAP = "{a}_maps[{a}._value, {a}.shape, {a}._kind]"
_TENSOR_MAP = "{a}_maps[{a}.data_ptr(), {a}.shape, {a}.stride(), {a}.dtype, {a}.get_device()]"
_MISFITS = AttributeError, KeyError, OverflowError, RuntimeError, TypeError, ValueError, struct.error


def specialise(
    device: "Device", launcher: Launcher, slots: Sequence[Slot], classes: Sequence[type], **shared: object
) -> Callable[..., None] | None:
    """Generate the launch function for these argument classes, or return None if one of them has no fast check.

    No text of the caller's goes into the generated source.
    """
    names, fits, values, with_torch = [f"a{n}" for n in range(len(slots))], [], [], False
    scope: dict[str, Any] = {}
    for a, slot, class_ in zip(names, slots, classes, strict=True):
        scope |= {f"{a}_class": class_, f"{a}_kinds": slot.kinds, f"{a}_maps": slot.maps}
        if class_ in slot.scalars:
            fit, value = f"type({a}) is {a}_class", a
        elif class_ is slot.own:
            fit, value = _OWN.format(a=a), f"{a}._value"
            fit += f" and type({a}) is {a}_class" * (class_ is EncodedMap)
        elif class_ is TorchMap:
            fit, value, with_torch = f"type({a}) is {a}_class and {_OWN.format(a=a)}", f"{a}._value", True
        elif slot.maps is not None and class_ is Array:
            fit, value = "True", _OWN_MAP.format(a=a)
        elif slot.maps is not None and class_ in slot.tensors:
            fit, value, with_torch = f"type({a}) is {a}_class and not {a}.is_neg()", _TENSOR_MAP.format(a=a), True
        elif class_ in slot.tensors:
            fit, value, with_torch = _TENSOR.format(a=a, mask=int(slot.mask)), f"{a}_address", True
        else:
            return None
        fits.append(fit)
        values.append(value)
    if with_torch:
        fits.append("stream is thread.stream is None")
        scope["torch_stream"] = foreign.torch_stream(device._backend.place)
    source = _SOURCE.format(
        parameters="".join(f"{a}=ABSENT, " for a in names) + "/," * bool(names),
        names="".join(f"{a}, " for a in names),
        fits=" and ".join(fits) or True,
        choose_stream="chosen = torch_stream()" if with_torch else _OUR_STREAM,
        values=", ".join(values),
    )
    scope |= shared | {
        "ABSENT": object(),
        "MISFITS": _MISFITS,
        "captures": device._backend.kept_by_captures,
        "context": launcher.context,
        "get_current": launcher.get_current,
        "launch_anywhere": launcher.launch_anywhere,
        "launch_kernel": launcher.launch,
        "local": launcher.local,
        "busy": device._pool.busy,
        "ours": launcher.context.handle_bytes,
        "pack": launcher.pack,
        "stream_number": device._stream_number,
    }
    exec(compile(source, "<ptxgen launch>", "exec"), scope)
    return scope["launch"]

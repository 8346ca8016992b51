"""A damaged safetensors file gives the values that it still describes, or a clear refusal."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from ptxgen.checkpoints import Checkpoint
from ptxgen.errors import InputError

VALUES = torch.arange(24.0).reshape(2, 12)
TENSORS = {"a": VALUES, "b": VALUES.half() + 1, "c": (VALUES + 2).to(torch.float8_e4m3fn), "d": VALUES.bfloat16() + 3}
WHOLE = save(TENSORS)
END = 8 + int.from_bytes(WHOLE[:8], "little")
ODD = [-1, 0, 1, 2, 24, 48, 2**31, 2**63, 2**64, 0.5, None, "1", [], [0], [0, 0], [1] * 70, [0, 2**62, 2**62], "I8", {}]


def with_a_field_changed(rng):
    header = json.loads(WHOLE[8:END])
    entry, key = header[rng.choice("abcd")], rng.choice(["dtype", "shape", "data_offsets"])
    if key != "dtype" and rng.random() < 0.5:
        entry[key][rng.randrange(2)] = rng.choice(ODD)
    else:
        entry[key] = rng.choice([*ODD, header[rng.choice("abcd")]["data_offsets"]])
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + WHOLE[END:]


def damaged(rng):
    """No change of a value's own bytes is among these, since the format has no checksum to tell it by."""
    anywhere, in_header, noise = rng.randrange(len(WHOLE)), rng.randrange(END), rng.randbytes(rng.choice([1, 1, 8]))
    return rng.choice(
        [
            WHOLE[:anywhere],
            WHOLE[:anywhere] + noise + WHOLE[anywhere:],
            WHOLE[:anywhere] + WHOLE[anywhere + len(noise) :],
            WHOLE[:in_header] + noise[:1] + WHOLE[in_header + 1 :],
            WHOLE + noise,
            WHOLE.replace(b'"a"', b'"' + noise[:1] + b'"'),
            with_a_field_changed(rng),
        ]
    )


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep(8)
def test_a_damaged_file_gives_right_values_or_a_refusal_that_names_it(tmp_path, seed):
    rng, outcomes, path = random.Random(seed), Counter(), tmp_path / "model.safetensors"
    originals = {bytes(tensor.view(torch.uint8).numpy()) for tensor in TENSORS.values()}
    for _ in range(500):
        path.write_bytes(data := damaged(rng))
        try:
            found = dict(Checkpoint(path))
        except InputError as error:
            outcomes["refused" if str(path) in str(error) else str(error)] += 1
            continue
        outcomes["read"] += 1
        assert {np.ascontiguousarray(values).tobytes() for values in found.values()} == originals
        assert {name: x.shape for name, x in found.items()} == {name: x.shape for name, x in load(data).items()}
    assert outcomes.keys() == {"read", "refused"}

"""What an error suggests."""

import pytest

from ptxgen.errors import InputError, unknown
from ptxgen.formats.dtypes import as_dtype


@pytest.mark.parametrize(
    ("name", "choices"),
    [(256, [64, 128]), ("8.9", ["8.7", "8.8"]), ((1, 8, 2), [(1, 8, 1)]), ("tanh", ["none", "silu", "gelu_tanh_fast"])],
)
def test_a_number_or_a_distant_name_is_not_taken_for_a_misspelling(name, choices):
    message = str(unknown("choice", name, choices))
    assert "Did you mean" not in message
    assert f"Choose from: {choices[0]}" in message


def test_a_misspelling_gets_its_word():
    assert "Did you mean 'silu'?" in str(unknown("activation", "SILLU", ["gelu", "silu"]))


def test_no_dtype_is_suggested_at_random():
    with pytest.raises(InputError, match="Name one as NumPy or PTX does"):
        as_dtype("pixel")

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def outside(name):
    """Reference data that is kept beside the repository, not in it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the outside reference data {name} is absent")
    return path

"""Real benchmarks, traces, tokenizers and kernel vectors, which are kept outside the repository."""

import os
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("THINKLAB_TEST_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))


def shared(relative):
    """Return the path of a file or folder of the test data, or skip the test where it is absent."""
    path = ROOT / relative
    if not path.exists():
        pytest.skip(f"test data {relative} is absent: set THINKLAB_TEST_DATA to the folder that holds it")
    return path

"""Runs one test on the arrays of each library that the operators take."""

import ml_dtypes
import numpy as np
import pytest

LIBRARIES = ["numpy", "paddle", pytest.param("cupy", marks=pytest.mark.gpu)]


def convert(array, library):
    if library == "numpy":
        return array.copy()
    bfloat16 = array.dtype == ml_dtypes.bfloat16
    plain = array.view(np.int16) if bfloat16 else array
    if library == "cupy":
        return pytest.importorskip("cupy").asarray(plain).view(array.dtype)
    pytest.importorskip("paddle")
    from thinklab.engine.backends.paddle.library import paddle

    tensor = paddle.to_tensor(plain)
    return tensor.view(paddle.bfloat16) if bfloat16 else tensor


def to_numpy(array):
    return array if isinstance(array, np.ndarray) else array.get() if hasattr(array, "get") else array.numpy()

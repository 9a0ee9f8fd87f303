"""Every kernel compiles, with nvcc where there is one and else with CuPy's NVRTC."""

import re
import shutil
import subprocess

import pytest

from thinklab.engine.backends.cuda.probe import cuda_obstacle
from thinklab.ops.kernels import kernel_source
from thinklab.shipped import KERNELS

MACROS = ["-DHEAD_DIM=128", "-DHEADS=16", "-DKV_HEADS=8", "-DNORM=1", "-DGATED=1", "-DOUTPUT=0"]


@pytest.mark.parametrize("file", sorted(path.name for path in KERNELS.glob("*.cu")))
def test_kernel_compiles_and_holds_its_operation(file, tmp_path):
    source, operation = kernel_source(file), file.removesuffix(".cu")
    assert '#include "' not in source
    if nvcc := shutil.which("nvcc"):
        (tmp_path / file).write_text(source)
        command = [nvcc, "-std=c++17", "-arch=sm_90", "-cubin", "-Werror=all-warnings", *MACROS, file, "-o", "out"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert re.search(rf"\.text\.{operation}(_16)?\0".encode(), (tmp_path / "out").read_bytes())
    elif cuda_obstacle() is None:
        import cupy

        module = cupy.RawModule(code=source, options=("--std=c++17", *MACROS))
        assert module.get_function(operation + ("_16" if "reorder" in operation else "")).num_regs > 0
    else:
        pytest.skip("neither nvcc nor CuPy with a GPU is here")

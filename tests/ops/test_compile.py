"""Every kernel compiles for the oldest cards, for Hopper and for the newest, with nvcc or else with CuPy's NVRTC."""

import re
import shutil
import subprocess

import pytest

from thinklab.engine.backends.cuda.probe import cuda_obstacle
from thinklab.ops.kernels import compiler_options, kernel_source
from thinklab.shipped import KERNELS

HEADS = {"HEAD_DIM": 128, "HEADS": 16, "KV_HEADS": 8}
TILING = {"ROWS": 128, "TOKENS": 32, "SPLITS": 1, "SHARING": 1, "EXPERTS": 0, "PACKING": 0, "BY_WARPS": 0}
WINDOW = HEADS | {"WINDOW": 100, "STATE_BYTES": 100 * 4096, "RING_BYTES": 32 * 4096}
DELTA_NET = {"KERNEL": 4, "KEY_HEADS": 1, "VALUE_HEADS": 2, "KEY_DIM": 128, "VALUE_DIM": 128}
CONSTANTS = {
    "add_experts": [{"SLOTS": 8}],
    "decode_attention": [HEADS | {"CHUNK": 32, "TILES": 1}, HEADS | {"CHUNK": 0, "TILES": 3}],
    "linear": [
        HEADS | TILING | {"OUTPUT": 4},
        TILING | {"OUTPUT": 3, "PACKING": 1},
        TILING | {"OUTPUT": 2, "EXPERTS": 1, "PACKING": 2, "BY_WARPS": 1, "TOKENS": 16},
    ],
    "delta_rule": [DELTA_NET | {"STATE_BYTES": 135_680, "RING_BYTES": 115_712, "WIDTH": 772, "STRENGTHS_WIDTH": 4}],
    "keep_window": [WINDOW],
    "window_attention": [WINDOW],
    "unpack_weights": [{"PACKING": 1}],
    "route": [{"ROUTED": 128, "CHOSEN": 8, "SHARED_GATE": 1}],
    "thin_linear": [{"NORM": 1, "GATED": 1, "OUTPUT": 0}],
}
CASES = [
    (path.stem, constants) for path in sorted(KERNELS.glob("*.cu")) for constants in CONSTANTS.get(path.stem, [HEADS])
]


@pytest.mark.slow
@pytest.mark.parametrize(("operation", "constants"), CASES, ids=[operation for operation, _ in CASES])
def test_kernel_compiles_and_holds_its_operation(operation, constants, tmp_path):
    source, options = kernel_source(f"{operation}.cu"), compiler_options(constants)
    assert '#include "' not in source
    if nvcc := shutil.which("nvcc"):
        (tmp_path / "kernel.cu").write_text(source)
        known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, check=True).stdout.split()
        for card in ("80", "90a" if operation == "linear" else "90", "120" if "sm_120" in known else "89"):
            target = f"-gencode=arch=compute_{card},code=sm_{card}"
            command = [nvcc, target, "-cubin", "-Werror=all-warnings", *options, "kernel.cu", "-o", "out"]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            assert re.search(rf"\.text\.{operation}(_16)?\0".encode(), (tmp_path / "out").read_bytes())
    elif cuda_obstacle() is None:
        import cupy

        module = cupy.RawModule(code=source, options=options)
        assert module.get_function(operation + ("_16" if "reorder" in operation else "")).num_regs > 0
    else:
        pytest.skip("neither nvcc nor CuPy with a GPU is here")

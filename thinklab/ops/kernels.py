"""Turns the files in `kernels/` into CuPy kernels."""

import re
from functools import cache
from typing import Any

from thinklab.shipped import KERNELS

_OWN_HEADER = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def kernel_source(file: str) -> str:
    """The file with our headers pasted in: CuPy's cache key would miss a change in an included file."""
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        return _OWN_HEADER.sub(lambda match: expand(match[1]), (KERNELS / name).read_text(encoding="utf-8"))

    return expand(file)


@cache
def load_kernel(operation: str, name: str | None = None, **constants: int) -> Any:
    """The kernel `name` (by default the operation's own) of `kernels/<operation>.cu`, with `constants` defined."""
    import cupy

    return cupy.RawKernel(kernel_source(f"{operation}.cu"), name or operation, options=compiler_options(constants))


def compiler_options(constants: dict[str, int]) -> tuple[str, ...]:
    return "--std=c++17", *(f"-D{key}={int(value)}" for key, value in constants.items())


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)

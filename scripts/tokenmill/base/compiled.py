"""Compile with numba: a loop only when its work repays the time that takes, a kernel always."""

import zlib
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
PYTHON_STEPS = 1_000_000  # This many steps of Python take about as long as loading numba.
# The steps of each loop that this process has asked for so far.
steps_asked: Counter[str] = Counter()


@cache
def _compile(loop: Callable[..., Any], **options: Any) -> Any:
    import numba

    # No fastmath: a fused multiply-add would change which part a blend picks.
    try:
        return numba.njit(loop, cache=True, nogil=True, **options)
    except RuntimeError:  # numba found no folder in which it may keep the compiled code.
        return numba.njit(loop, nogil=True, **options)


def compiled_if_worth_it(steps: int, loop: F) -> F | None:
    """Steps add up over calls: the 300 parts of a blend are each small, but not together."""
    steps_asked[loop.__name__] += steps
    return _compile(loop) if steps_asked[loop.__name__] > PYTHON_STEPS else None


@cache
def _checksum(folder: Path) -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(folder.glob("[!.]*.py"))))


def kernel(function: F, **options: Any) -> F:
    """Compile at the first call. A kernel may call those of its folder, but may not allocate."""
    # numba notices edits to a function's own file only, and would keep an old copy of a callee
    # from another file. It names cache files after the function, so the name covers the folder.
    function.__qualname__ += f"_{_checksum(Path(function.__code__.co_filename).parent):08x}"
    # Without numba's runtime, passing an array to another kernel costs no reference counting.
    options |= {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
    return cast(F, _compile(function, **options))


def inlined_kernel(function: F) -> F:
    """A kernel that is copied into its callers, because a call would cost more than its work."""
    return kernel(function, forceinline=True)

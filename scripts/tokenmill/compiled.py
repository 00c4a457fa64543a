"""Compile a loop with numba only when there is enough work to repay the time that takes."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
PYTHON_STEPS = 1_000_000  # This many steps of Python take about as long as loading numba.
# The steps of each loop that this process has asked for so far.
steps_asked: Counter[str] = Counter()


@cache
def _compile(loop: Callable[..., Any]) -> Any:
    import numba

    # No fastmath: a fused multiply-add would change which part a blend picks.
    try:
        return numba.njit(loop, cache=True, nogil=True)
    except RuntimeError:  # numba found no folder in which it may keep the compiled code.
        return numba.njit(loop, nogil=True)


def compiled_if_worth_it(steps: int, loop: F) -> F | None:
    """Steps add up over calls: the 300 parts of a blend are each small, but not together."""
    steps_asked[loop.__name__] += steps
    return _compile(loop) if steps_asked[loop.__name__] > PYTHON_STEPS else None

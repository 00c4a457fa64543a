"""Sequential loops run as plain Python on small inputs, and compiled on large ones."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
PYTHON_STEPS = 1_000_000  # about as long as it takes to load numba
steps_asked: Counter[str] = Counter()  # of each loop, in this process


@cache
def _compile(loop: Callable[..., Any]) -> Any:
    import numba

    # No fastmath: a fused multiply-add would change which part a blend picks.
    try:
        return numba.njit(loop, cache=True, nogil=True)
    except RuntimeError:  # nowhere to keep the compiled code
        return numba.njit(loop, nogil=True)


def compiled_if_worth_it(steps: int, loop: F) -> F | None:
    """Steps add up over calls: the 300 parts of a blend are each small, but not together."""
    steps_asked[loop.__name__] += steps
    return _compile(loop) if steps_asked[loop.__name__] > PYTHON_STEPS else None

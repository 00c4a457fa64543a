"""Settings of the whole process."""

import atexit
import gc
import os
import resource


def trim_overhead() -> None:
    """For a process that runs one command or job. The Python interface does not call this."""
    # numpy's BLAS and Arrow's allocator start threads that nothing here needs.
    os.environ.update(OPENBLAS_NUM_THREADS="1", ARROW_DEFAULT_MEMORY_POOL="system")
    # Imports and vocabularies are many objects and no garbage, so looking for it is wasted.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def allow_open_files(count: int) -> int:
    """Raise the limit on open files if it is below `count`. Returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        # A trainer also needs some for its sockets and workers.
        soft = 4 * count if hard < 0 else min(4 * count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return count if soft < 0 else soft

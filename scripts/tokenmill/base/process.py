"""Settings for a process that runs one command or job. The Python interface changes none."""

import atexit
import gc
import os


def trim_overhead() -> None:
    # numpy's BLAS and Arrow's allocator start threads that nothing here needs.
    os.environ.update(OPENBLAS_NUM_THREADS="1", ARROW_DEFAULT_MEMORY_POOL="system")
    # Imports and vocabularies are many objects and no garbage, so looking for it is wasted.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)

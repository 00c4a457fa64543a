"""Encode blocks in forked processes, in order. The engines hold the GIL, so threads cannot help.

The parent reads and writes, and encodes too whenever the workers are busy, so N processes use
N cores.
"""

import select
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack

from msgspec import msgpack

from tokenmill.base.errors import Interrupted
from tokenmill.base.workers import Worker
from tokenmill.tokenize.encode import Encoded, Task

# The workers get this many blocks to start on, while the parent loads the reference tokenizer.
SLOTS = 32
# After that, this many blocks wait for each worker. More would leave the parent idle at the end.
QUEUE = 6
MOST_PROCESSES = 64  # One reader cannot feed more, and each keeps files open.


def encode_in_order(
    encode: Callable[[Task], Encoded], tasks: Iterator[Task], processes: int
) -> Generator[Encoded, None, None]:
    processes = min(processes, MOST_PROCESSES)
    slots = max(QUEUE, SLOTS // max(1, processes - 1))
    finished: dict[Worker, deque[Encoded]] = {}
    order: deque[Worker | Encoded] = deque()

    def answer(message: bytes) -> bytes:
        return msgpack.encode(encode(msgpack.decode(message, type=Task)))

    def collect(worker: Worker) -> None:
        if (data := worker.receive()) is None:
            raise Interrupted("a tokenizing process died. Give the job more memory.")
        finished[worker].append(msgpack.decode(data, type=Encoded))

    def ready(most_pending: int) -> Iterator[Encoded]:
        while order:
            if isinstance(head := order[0], Worker):
                if not finished[head]:
                    if len(order) <= most_pending:
                        return
                    collect(head)
                head = finished[head].popleft()
            order.popleft()
            yield head

    with ExitStack() as stack:
        for _ in range(processes - 1):
            finished[worker := Worker(answer, list(finished), slots)] = deque()
            stack.callback(worker.close)
        for task in tasks:
            for worker in finished:
                while worker.waiting and select.select([worker], [], [], 0)[0]:
                    collect(worker)
            idlest = min(finished, key=lambda worker: worker.waiting, default=None)
            if idlest is not None and (idlest.sent < slots or idlest.waiting < QUEUE):
                idlest.send(msgpack.encode(task))
                order.append(idlest)
                if idlest.sent < slots:
                    continue
            else:
                order.append(encode(task))
            yield from ready(most_pending=2 * slots * len(finished))
        yield from ready(most_pending=0)

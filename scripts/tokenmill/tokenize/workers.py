"""Encode blocks in forked processes, in order. The engines hold the GIL, so threads cannot help.

The parent reads and writes, and encodes too whenever the children are busy, so N processes use
N cores. Blocks travel through nameless files and only their sizes through pipes, which therefore
never fill.
"""

import os
import select
import signal
import struct
import tempfile
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress

import msgspec

from tokenmill.base.errors import TokenmillError
from tokenmill.tokenize.encode import Encoded, Task

# The children get this many blocks to start on, while the parent loads the reference tokenizer.
SLOTS = 32
# After that, this many blocks wait for each child. More would leave the parent idle at the end.
QUEUE = 6
MOST_PROCESSES = 64  # One reader cannot feed more, and each keeps files open.
SIZE = struct.Struct("q")


def _new_slot() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("tokenmill")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _put(slot: int, pipe: int, message: object) -> None:
    data = memoryview(msgspec.msgpack.encode(message))
    done = 0
    while done < len(data):
        done += os.pwrite(slot, data[done:], done)
    os.write(pipe, SIZE.pack(len(data)))


def _get(slot: int, pipe: int) -> bytes | None:
    size = os.read(pipe, SIZE.size)
    return os.pread(slot, SIZE.unpack(size)[0], 0) if size else None


class Child:
    def __init__(
        self, encode: Callable[[Task], Encoded], elders: list["Child"], slots: int
    ) -> None:
        self.slots = [_new_slot() for _ in range(slots)]
        self.sent = self.received = 0
        self.finished: deque[Encoded] = deque()
        tasks, self.tasks = os.pipe()
        self.results, results = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            # With these ends closed, a child sees the end of its pipe if the parent is killed.
            for child in self, *elders:
                os.close(child.tasks)
                os.close(child.results)
            self._serve(encode, tasks, results)
        os.close(tasks)
        os.close(results)

    def _serve(self, encode: Callable[[Task], Encoded], tasks: int, results: int) -> None:
        try:
            while data := _get(slot := self.slots[self.received % len(self.slots)], tasks):
                _put(slot, results, encode(msgspec.msgpack.decode(data, type=Task)))
                self.received += 1
        except (BrokenPipeError, KeyboardInterrupt):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    @property
    def waiting(self) -> int:
        return self.sent - self.received

    def send(self, task: Task) -> None:
        with suppress(BrokenPipeError):  # If the child has died, collect() will say so.
            _put(self.slots[self.sent % len(self.slots)], self.tasks, task)
        self.sent += 1

    def collect(self, wait: bool) -> None:
        while self.waiting and (wait or select.select([self.results], [], [], 0)[0]):
            data = _get(self.slots[self.received % len(self.slots)], self.results)
            if data is None:
                raise TokenmillError("a tokenizing process died. Give the job more memory.")
            self.finished.append(msgspec.msgpack.decode(data, type=Encoded))
            self.received += 1
            wait = False

    def close(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        for descriptor in self.tasks, self.results, *self.slots:
            os.close(descriptor)


def encode_in_order(
    encode: Callable[[Task], Encoded], tasks: Iterator[Task], processes: int
) -> Generator[Encoded, None, None]:
    processes = min(processes, MOST_PROCESSES)
    slots = max(QUEUE, SLOTS // max(1, processes - 1))
    children: list[Child] = []
    order: deque[Child | Encoded] = deque()

    def ready(most_pending: int) -> Iterator[Encoded]:
        while order:
            if isinstance(head := order[0], Child):
                if not head.finished and len(order) <= most_pending:
                    return
                head.collect(wait=not head.finished)
                head = head.finished.popleft()
            order.popleft()
            yield head

    with ExitStack() as stack:
        for _ in range(processes - 1):
            children.append(Child(encode, children, slots))
            stack.callback(children[-1].close)
        for task in tasks:
            for child in children:
                child.collect(wait=False)
            idlest = min(children, key=lambda child: child.waiting, default=None)
            if idlest is not None and (idlest.sent < slots or idlest.waiting < QUEUE):
                idlest.send(task)
                order.append(idlest)
                if idlest.sent < slots:
                    continue
            else:
                order.append(encode(task))
            yield from ready(most_pending=2 * slots * len(children))
        yield from ready(most_pending=0)

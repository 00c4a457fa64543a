"""A forked process that answers messages, and keeps what it has loaded from one to the next.

Messages travel through nameless files and only their sizes through pipes, which therefore never
fill. Nothing is pickled.
"""

import os
import signal
import struct
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress

from tokenmill.base.errors import Interrupted
from tokenmill.base.files import guarded_by

SIZE = struct.Struct("q")


def _new_slot() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("tokenmill")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _put(slot: int, pipe: int, message: bytes) -> None:
    data, done = memoryview(message), 0
    while done < len(data):
        done += os.pwrite(slot, data[done:], done)
    os.write(pipe, SIZE.pack(len(data)))


def _get(slot: int, pipe: int) -> bytes | None:
    size = os.read(pipe, SIZE.size)
    return os.pread(slot, SIZE.unpack(size)[0], 0) if size else None


class Worker:
    def __init__(
        self, answer: Callable[[bytes], bytes], others: list["Worker"], slots: int = 1
    ) -> None:
        """At most `slots` messages may wait for their answers. `others` are the living workers."""
        self.slots = [_new_slot() for _ in range(slots)]
        self.parent, self.sent, self.received = os.getpid(), 0, 0
        (messages, self.messages), (self.answers, answers) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            # With these ends closed, a worker sees the end of its pipe if the parent is killed.
            for worker in self, *others:
                os.close(worker.messages)
                os.close(worker.answers)
            self._serve(answer, messages, answers)
        os.close(messages)
        os.close(answers)

    def _require_parent(self) -> None:
        if os.getppid() != self.parent:
            raise Interrupted("its job was killed. Run it again.")

    def _slot(self, number: int) -> int:
        return self.slots[number % len(self.slots)]

    def _serve(self, answer: Callable[[bytes], bytes], messages: int, answers: int) -> None:
        try:
            with guarded_by(self._require_parent), suppress(BrokenPipeError, KeyboardInterrupt):
                while (message := _get(self._slot(self.received), messages)) is not None:
                    _put(self._slot(self.received), answers, answer(message))
                    self.received += 1
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    @property
    def waiting(self) -> int:
        return self.sent - self.received

    def fileno(self) -> int:
        """A descriptor for `select`, which is readable when an answer has come."""
        return self.answers

    def send(self, message: bytes) -> None:
        with suppress(BrokenPipeError):  # If the worker has died, `receive` will say so.
            _put(self._slot(self.sent), self.messages, message)
        self.sent += 1

    def receive(self) -> bytes | None:
        """Wait for the next answer. Returns None if the worker has died."""
        self.received += 1
        return _get(self._slot(self.received - 1), self.answers)

    def close(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        for descriptor in self.messages, self.answers, *self.slots:
            os.close(descriptor)

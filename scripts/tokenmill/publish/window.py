"""Choose which of a bundle's files a node holds, if it has no room for all of them."""

from collections.abc import Container

from tokenmill.base.units import format_bytes
from tokenmill.bundle.manifest import File
from tokenmill.bundle.order import Order

SMALL_ENDINGS = (".json", ".yaml")


def size_of(files: list[File]) -> int:
    """Files that have the same bytes are stored once."""
    return sum({file.checksum: file.size for file in files}.values())


class Window:
    def __init__(self, files: list[File], order: Order | None, first_sample: int) -> None:
        self.files, self.order = files, order
        by_path = {file.path: file for file in files}
        first_row = order.rows_for(first_sample + 1) - 1 if order else 0
        self.ahead: list[list[File]] = []
        self.behind: list[File] = []
        for segment in order.segments if order else ():
            own = [by_path.pop(segment.prefix + ending) for ending in segment.endings]
            if segment.stop > first_row:
                self.ahead.append(own)
            else:
                self.behind += own
        self.small: list[File] = []  # A container that cannot see the bundle still needs these.
        self.held_out: list[File] = []
        self.others: list[File] = []
        for path, file in by_path.items():
            if path.startswith("tokenizer/") or path.endswith(SMALL_ENDINGS):
                self.small.append(file)
            else:
                is_held = path.startswith(("valid/", "test/", "kept/"))
                (self.held_out if is_held else self.others).append(file)

    def choose(self, room: float, pinned: Container[str]) -> list[File]:
        """The holdouts, then the segments from the first sample on, then the rest."""
        chosen = [*self.small, *(file for file in self.files if file.path in pinned)]
        known = {file.checksum for file in chosen}
        room -= size_of(chosen)

        def take(files: list[File]) -> bool:
            nonlocal room
            size = size_of([file for file in files if file.checksum not in known])
            if size > max(0, room):
                return False
            room -= size
            chosen.extend(files)
            known.update(file.checksum for file in files)
            return True

        for file in self.held_out:
            take([file])
        all(map(take, self.ahead))  # This stops at the first segment that does not fit.
        for file in self.others:
            take([file])
        return chosen

    def describe(self, local: set[str]) -> str:
        size = size_of([file for file in self.files if file.path in local])
        text = f"{format_bytes(size)} of {format_bytes(size_of(self.files))} of data"
        if order := self.order:
            own = [segment for segment in order.segments if f"{segment.prefix}.bin" in local]
            spans: list[tuple[int, int]] = []
            for segment in own:
                start = spans.pop()[0] if spans and spans[-1][1] == segment.start else segment.start
                spans.append((start, segment.stop))
            shown = (f"{order.sample_of(a):,} to {order.sample_of(b) - 1:,}" for a, b in spans)
            text += f", with the samples {' and '.join(shown)}" if own else ", with no sample"
        return text

"""Match a stored field against a list of values, or a URL against a list of hosts."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill.base.errors import UsageError
from tokenmill.base.files import text_hash
from tokenmill.formats.attributes import Values, read_values
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import among
from tokenmill.plan.blocking import HOST, URL, columns_for
from tokenmill.readers.where import as_text

COMMENT = re.compile(r"(?:^|[ \t])#.*", re.MULTILINE)
# Before a host there may be a hosts file's address, a scheme, a user, a wildcard or www.
ADDRESS = re.compile(
    r"(?:[\d.:]+\s+)?(?:[a-z][a-z0-9+.-]*://|//|\|\|)?(?:[^/?#@]*@)?(?:\*?\.)?(?:www\.)?"
    r"(\[[^\]]*\]|[^/?#:^\s]*)(?::\d*)?([^#]*)",
    re.IGNORECASE,
)
NOT_PLAIN_HOST = re.compile(r"[^a-z0-9.\n-]|^\.|^www\.|\.$", re.MULTILINE)


def _host_and_rest(address: str) -> tuple[str, str]:
    match = ADDRESS.match(address)
    assert match is not None
    host = match[1].lower().rstrip(".")
    if not host.isascii():
        with suppress(UnicodeError):
            host = host.encode("idna").decode()
    return host, match[2]


def normalized(field: str, value: str) -> str:
    if field not in (HOST, URL):
        return value
    host, rest = _host_and_rest(value)
    return host if field == HOST else host + rest.rstrip("/")


def read_entries(path: str, field: str) -> list[str]:
    """No error may show an entry."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not text in UTF-8. Save it as that, and do not compress it.")
    text = COMMENT.sub("", text) if "#" in text else text
    lines = list(filter(None, map(str.strip, text.split("\n"))))
    if field == HOST:  # Nearly all lines of a long list are in their normal form.
        return [normalized(field, s) if NOT_PLAIN_HOST.search(s) else s for s in lines]
    return [normalized(field, line) for line in lines]


class Listed:
    def __init__(self, field: str, entries: Iterable[str]) -> None:
        """`entries` must be normalized."""
        self.field = field
        self.hashes = np.sort(self._hashes(entries))

    def _hashes(self, texts: Iterable[str]) -> Array:
        encoded = (text.encode(errors="surrogatepass") for text in texts)
        seed = text_hash(self.field)
        return np.fromiter(map(xxh3_64_intdigest, encoded, repeat(seed)), np.uint64)

    def _forms(self, value: Any) -> Iterator[str]:
        for each in value if isinstance(value, list) else [] if value is None else [value]:
            is_whole = isinstance(each, float) and each.is_integer()
            text = normalized(self.field, as_text(int(each) if is_whole else each).strip())
            yield text
            while self.field == HOST and (text := text.partition(".")[2]):
                yield text

    def _entries_for(self, values: list[object]) -> Array:
        pairs = [(n, form) for n, value in enumerate(values) for form in self._forms(value)]
        hashes, found = self._hashes(form for _, form in pairs), np.zeros(len(values), np.uint64)
        is_listed = among(hashes, self.hashes)
        found[np.array([n for n, _ in pairs], int)[is_listed]] = hashes[is_listed]
        return found

    def matches(self, values: Values) -> Array:
        """For each value, the hash of an entry that names it, or 0."""
        distinct, places = values.tabulated()
        return self._entries_for(distinct).take(places)

    def search(self, columns: dict[str, str]) -> Array | None:
        """`matches` for a shard, given its columns' files. None if it lacks the column."""
        found = [
            np.concatenate(list(map(self.matches, read_values(Path(columns[name]), name))))
            for name in columns_for(self.field)
            if name in columns
        ]
        return np.max(found, axis=0) if found else None

"""Fetch one file. It resumes an earlier attempt, and gets its final name only once verified."""

import hashlib
import os
import re
from collections.abc import Generator
from contextlib import closing
from itertools import chain
from pathlib import Path

from tokenmill.base import web
from tokenmill.base.errors import TokenmillError, notice
from tokenmill.base.files import BLOCK, checksum, find_record, give_name, read_blocks, write_json
from tokenmill.base.locks import exclusive, lock_beside
from tokenmill.base.progress import progress
from tokenmill.download.demo import demo_file
from tokenmill.sources.fetched import Fetched, fetched_path, is_fetched, suspect_path
from tokenmill.sources.lockfile import (
    LOCK_FILE,
    RELIST,
    describe_object,
    filesystem_error,
    open_filesystem,
)
from tokenmill.sources.model import InputFile
from tokenmill.sources.presets import DEMO_SCHEME


class Transfer:
    """One file's download. The part that has come survives any failure, for the next attempt."""

    def __init__(self, file: InputFile) -> None:
        self.file, self.url, self.path = file, file.url or "", Path(file.path)
        self.part = self.path.with_name(f".{self.path.name}.incomplete")
        self.record = self.part.with_suffix(".resume")
        started = find_record(self.record, Fetched)
        self.validator = started.validator if started else None
        if started is None or started.version != file.stamp:
            self.part.unlink(missing_ok=True)
        self.furthest = self.held

    @property
    def held(self) -> int:
        return self.part.stat().st_size if self.part.exists() else 0

    def _restart(self, validator: str | None) -> None:
        self.part.write_bytes(b"")
        self.validator = validator
        write_json(self.record, Fetched(version=self.file.stamp, validator=validator))

    def _expect(self, size: int | None) -> None:
        if None not in (size, self.file.size) and size != self.file.size:
            raise TokenmillError(
                f"{web.redact(self.url)} has {size:,} bytes, but {LOCK_FILE} pins "
                f"{self.file.size:,}. {RELIST}"
            )

    def _http(self) -> Generator[bytes, None, None]:
        import urllib3

        # With neither a validator nor a checksum, a join of two versions could go unseen.
        offset = self.held if self.validator or self.file.checksum else 0
        # The hub, which has a checksum for every file, serves its largest ones only by ranges.
        is_ranged = offset or (self.file.checksum and self.file.size)
        headers = {"Range": f"bytes={offset}-"} if is_ranged else {}
        if offset and self.validator and not self.file.checksum:
            headers["If-Range"] = self.validator
        with web.new_session() as session:
            try:
                response = web.send(session, "GET", self.url, headers, stream=True)
            except web.Refused as refusal:
                if refusal.status != 416:
                    raise
                self._restart(None)
                raise web.Transient(f"{web.redact(self.url)} cannot be resumed", 0) from None
            span = re.match(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
            if response.status_code == 206:
                is_same = self.file.checksum or web.validator(response) in (None, self.validator)
                if not span or int(span[1]) != offset or not is_same:
                    self._restart(None)
                    raise web.Transient(f"{web.redact(self.url)} changed during the download", 0)
                size: int | None = int(span[2])
            else:
                size = web.stated_size(response)
            # This comes first, so that a proxy's error page cannot wipe the part that has come.
            self._expect(size)
            if response.status_code != 206 or not offset:
                self._restart(web.validator(response))
            try:
                while block := response.raw.read1(BLOCK, decode_content=False):
                    yield block
            except urllib3.exceptions.HTTPError:
                size = -1
            if (size or self.file.size or self.held) != self.held:
                raise web.Transient(f"{web.redact(self.url)} was cut off after {self.held:,} bytes")

    def _filesystem(self) -> Generator[bytes, None, None]:
        filesystem, path = open_filesystem(self.url)
        try:
            filesystem.invalidate_cache()
            info = filesystem.info(path)
            self._expect(info["size"])
            if (version := describe_object(info)) != self.validator:
                self._restart(version)
            with filesystem.open(path, "rb") as source:
                source.seek(self.held)
                yield from read_blocks(source)
        except TokenmillError:
            raise
        except Exception as error:  # Each of fsspec's file systems raises its own errors.
            raise filesystem_error(self.url, error) from None

    def _attempt(self) -> bool:
        """Whether the file is whole. A cut after new bytes is no failure, however often."""
        if self.part.exists() and self.held == self.file.size:
            return True
        source = self._http() if web.is_http(self.url) else self._filesystem()
        try:
            with progress(self.file.name, self.file.size) as advance, closing(source):
                # Only after the first block is it known whether the server resumes or starts over.
                first = next(source, b"")
                advance(self.held)
                with self.part.open("ab") as out:
                    for block in chain([first], source):
                        out.write(block)
                        out.flush()
                        advance(len(block))
        except web.Transient:
            if self.held <= self.furthest:
                raise
            self.furthest = self.held
            return False
        return True

    def run(self) -> None:
        for last_try in False, True:
            while not web.with_retries(self._attempt):
                pass
            self._expect(self.held)
            if matches_checksum(self.part, self.file.checksum):
                break
            self._restart(None)
            self.furthest = 0
            if last_try:
                raise TokenmillError(
                    f"{web.redact(self.url)} does not match its published checksum "
                    f"({self.file.checksum}). Try a `mirror`, or `skip` the file. {RELIST}"
                )
            notice(f"{self.file.name} does not match its checksum; fetching it again")
        with self.part.open("rb") as file:
            os.fsync(file.fileno())
        give_name(self.part, self.path)


def matches_checksum(path: Path, published: str | None) -> bool:
    if published is None:
        return True
    kind, _, wanted = published.partition(":")
    header = b"blob %d\0" % path.stat().st_size
    total = hashlib.sha1(header, usedforsecurity=False) if kind == "git" else hashlib.sha256()
    with path.open("rb") as file:
        for block in read_blocks(file):
            total.update(block)
    return total.hexdigest() == wanted


def fetch(file: InputFile, again: bool = False) -> None:
    path = Path(file.path)
    with exclusive(lock_beside(path), f"another run that is fetching {file.name}"):
        # If its host marks no versions, only fetching can tell whether a bad file was mended.
        again |= suspect_path(path).exists() and file.stamp.endswith(":")
        if again or not is_fetched(path, file.stamp):
            _fetch(file, path, again)
        suspect_path(path).unlink(missing_ok=True)


def _fetch(file: InputFile, path: Path, again: bool) -> None:
    fetched_path(path).unlink(missing_ok=True)
    transfer, verifiable = Transfer(file), not again and file.checksum and path.exists()
    if transfer.url.startswith(DEMO_SCHEME):
        demo_file(transfer.url.removeprefix(DEMO_SCHEME), path)
    elif not (verifiable and matches_checksum(path, file.checksum)):
        transfer.run()
    forced = checksum(path) if again else ""
    record = Fetched(version=file.stamp, size=path.stat().st_size, forced=forced)
    write_json(fetched_path(path), record)
    transfer.record.unlink(missing_ok=True)

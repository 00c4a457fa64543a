"""tokenmill.lock stores each remote listing, so later runs see the same files, even offline."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from tokenmill.base import web
from tokenmill.base.errors import TokenmillError, UsageError, name_some
from tokenmill.base.files import Record, read_record, write_json

if TYPE_CHECKING:
    from requests import Session

LOCK_FILE = Path("tokenmill.lock")
RELIST = f"If it was changed on purpose, delete {LOCK_FILE} to pin it afresh."
PROBES_AT_ONCE = 8


class Remote(Struct, omit_defaults=True):
    name: str
    size: int | None = None
    checksum: str | None = None  # It starts with "sha256:" or "git:".
    version: str | None = None  # This is None until the server has been asked.
    url: str | None = None  # It is stored only if it neither follows from the name nor is secret.


class Listing(Struct, omit_defaults=True):
    files: list[Remote]
    revision: str | None = None
    notices: list[str] = []
    passed_over: list[str] = []  # The other files that were seen.


@dataclass(frozen=True)
class RemoteSource:
    key: str  # Its key in the lock file, which a mirror does not change.
    folder: str  # Where its files go, under the download folder.
    list_files: Callable[[], Listing]
    url_of: Callable[[Listing, Remote], str]
    text_field: str = "text"
    root: str | None = None  # The folder that names are relative to, if that is not `folder`.
    is_list: bool = False  # If set, each file's own folder is a root.


class Pins(Record):
    listings: dict[str, Listing] = {}
    queries: dict[str, str] = {}  # For URLs with a query: a digest of the one that has each place.
    tokenizers: dict[str, str] = {}  # The commit of each tokenizer from the hub.
    # For RUN/SOURCE/SPLIT: the tokens that were asked for, and the last text hash that is held out.
    holdouts: dict[str, tuple[int, int]] = {}
    # For RUN/SOURCE/COLUMN/DIGEST: the edges of its quantiles, within each group above it.
    quantiles: dict[str, dict[str, list[float]]] = {}


def open_filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise UsageError(f"{web.redact(url)}: {error}. For s3://, install s3fs.") from None
    return filesystem, path


def filesystem_error(url: str, error: Exception) -> TokenmillError:
    return TokenmillError(
        web.redact(f"{url}: {type(error).__name__}: {error}. Check the URL and your credentials.")
    )


def describe_object(info: dict[str, Any]) -> str:
    marks = ("ETag", "etag", "generation", "mtime", "LastModified", "modify")
    return f"{info['size']}:{next((info[mark] for mark in marks if info.get(mark)), '')}"


def _probe(session: "Session", remote: Remote, url: str) -> None:
    if not web.is_http(url):
        filesystem, path = open_filesystem(url)
        try:
            filesystem.invalidate_cache()
            info = filesystem.info(path)
        except Exception as error:  # Each of fsspec's file systems raises its own errors.
            raise filesystem_error(url, error) from None
        remote.size, remote.version = info["size"], describe_object(info)
        return
    try:
        response = web.with_retries(lambda: web.send(session, "HEAD", url))
    except web.Refused as refusal:
        if refusal.status == 404:
            raise
        # Signed URLs and some servers allow only GET.
        response = web.with_retries(lambda: web.send(session, "GET", url, stream=True))
        response.close()
    remote.size = web.stated_size(response)
    remote.version = remote.checksum or f"{remote.size}:{web.validator(response) or ''}"


def _probe_all(files: list[tuple[Remote, str]]) -> None:
    """Each thread keeps its connection: a TLS handshake costs far more than a request."""
    from concurrent.futures import ThreadPoolExecutor

    sessions: dict[int, Session] = {}
    missing = []

    def probe(file: tuple[Remote, str]) -> None:
        if (thread := threading.get_ident()) not in sessions:
            sessions[thread] = web.new_session()
        try:
            _probe(sessions[thread], *file)
        except web.Refused as refusal:
            if refusal.status != 404:
                raise
            missing.append(web.redact(file[1]))

    pool = ThreadPoolExecutor(PROBES_AT_ONCE)
    try:
        list(pool.map(probe, files))
    finally:
        pool.shutdown(cancel_futures=True)
        for session in sessions.values():
            session.close()
    if missing:
        raise TokenmillError(
            f"HTTP 404 for {name_some(sorted(missing), 40)}. "
            "Check the URL, or list under `skip` what is gone for good."
        )


class LockFile:
    def __init__(self) -> None:
        self.pins = read_record(LOCK_FILE, Pins) if LOCK_FILE.exists() else Pins()
        self.changed = False
        self.claimed: dict[str, str] = {}

    def listing(self, origin: RemoteSource) -> Listing:
        if origin.key not in self.pins.listings:
            self.pins.listings[origin.key] = origin.list_files()
            self.changed = True
        return self.pins.listings[origin.key]

    def pin_tokenizer(self, source: str, commit: str) -> None:
        self.changed |= self.pins.tokenizers.get(source) != commit
        self.pins.tokenizers[source] = commit

    def pin_holdouts(self, cuts: dict[str, tuple[int, int]]) -> None:
        self.changed |= not cuts.items() <= self.pins.holdouts.items()
        self.pins.holdouts |= cuts

    def pin_quantiles(self, cuts: dict[str, dict[str, list[float]]]) -> None:
        self.changed |= self.pins.quantiles | cuts != self.pins.quantiles
        self.pins.quantiles |= cuts

    def reserve(self, place: str, url_digest: str) -> bool:
        """Whether `place` in the download folder is this URL's. The first to ask gets it."""
        self.changed |= place not in self.pins.queries
        return self.pins.queries.setdefault(place, url_digest) == url_digest

    def pin(self, files: list[tuple[Remote, str]]) -> None:
        """Ask for the size and version of each file that has none yet."""
        if unknown := [(remote, url) for remote, url in files if remote.version is None]:
            self.changed = True
            _probe_all(unknown)

    def pin_again(self, files: list[tuple[Remote, str]]) -> None:
        """Look for repairs at the source. Where it cannot be asked, the old pins stand."""
        if files:
            self.changed = True
            with suppress(TokenmillError):
                _probe_all(files)

    def claim(self, path: str, version: str) -> None:
        if self.claimed.setdefault(path, version) != version:
            raise UsageError(
                f"another source needs a different version of {path}. Give both the same "
                "`revision`, or prepare them in separate runs."
            )

    def save(self) -> None:
        if self.changed:
            write_json(LOCK_FILE, self.pins)

"""List sources that are given as URLs: one by one, in a list, or on an fsspec file system."""

import glob
import json
import os
import re
from functools import cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from tokenmill.base import web
from tokenmill.base.errors import UsageError
from tokenmill.base.files import Record, digest, find_record, to_json, write_bytes
from tokenmill.readers.names import is_data_name, is_packed_name
from tokenmill.sources.local import is_matched
from tokenmill.sources.lockfile import (
    RELIST,
    Listing,
    LockFile,
    Remote,
    RemoteSource,
    describe_object,
    filesystem_error,
    open_filesystem,
)

SIGNATURE = re.compile(
    r"x-(amz|goog)-.*|signature|expires|policy|key-pair-id|(aws|google)access(key)?id"
    r"|(access_?|auth_?)?token|api_?key",
    re.IGNORECASE,
)
AZURE_SIGNATURE = re.compile(r"s(ig|[etpvri]|pr|ip|s|rt|k[a-z]+)")


def location(url: str, digits: int = 8) -> str:
    """A URL's place under the download folder: its host and whole path."""
    parts = urlsplit(url)
    *folders, name = unquote(parts.path).split("/")
    # A signature changes from day to day, while the rest of a query tells files apart.
    pairs = [pair.partition("=") for pair in parts.query.split("&") if pair]
    signature = AZURE_SIGNATURE if any(key == "sig" for key, _, _ in pairs) else SIGNATURE
    rest = ["".join(pair) for pair in pairs if not signature.fullmatch(pair[0])]
    query = [digest("&".join(rest), length=digits)] if rest else []
    return "/".join(part for part in (_host(url), *folders, *query, name or "index") if part)


def _own_location(url: str, lock: LockFile) -> str:
    """As `location`, but with a longer digest if another URL's query has taken the short one."""
    short, long = location(url), location(url, digits=32)
    return short if short == long or lock.reserve(short, digest(long)) else long


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2].replace(":", "_")


def mirrored(url: str, mirror: str | None) -> str:
    parts = urlsplit(url)
    return url if mirror is None else mirror.rstrip("/") + url.split(parts.netloc, 1)[1]


def read_lines(place: str) -> list[str]:
    data = web.request("GET", place).content if web.is_http(place) else Path(place).read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(f"{web.redact(place)} is not text ({error}). Save it as UTF-8.") from None
    lines = [line.strip() for line in text.splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


def url_origin(url: str, mirror: str | None, lock: LockFile) -> RemoteSource:
    folder, name = os.path.split(place := _own_location(url, lock))
    return RemoteSource(
        f"url {place}",
        folder,
        lambda: Listing([Remote(name)]),
        lambda listing, file: mirrored(url, mirror),
    )


class SignedUrls(Record, kw_only=True):
    """The URLs of a remote list that must stay out of the lock file, by their files' names."""

    urls: dict[str, str]


def list_origins(
    place: str, mirror: str | None, lock: LockFile, downloads: str
) -> list[RemoteSource]:
    def urls(source: str) -> list[str]:
        found = read_lines(source)
        for line in found or [""]:
            if not web.is_http(line):
                raise UsageError(
                    web.redact(f"{place} lists {line[:60]!r}, not an http(s) URL. List one a line.")
                )
        return found

    # A local list may be edited, so its files are pinned but the list itself is not.
    if not web.is_http(place):
        return [url_origin(url, mirror, lock) for url in urls(os.path.expanduser(place))]

    key = f"list {_own_location(place, lock)}"
    hidden = Path(downloads, ".signed", f"{digest(key)}.json")

    def hide_secrets(listing: Listing) -> Listing:
        if secret := {f.name: f.url for f in listing.files if f.url and web.has_secret(f.url)}:
            write_bytes(hidden, to_json(SignedUrls(urls=secret)), private=True)
            listing.files = [replace(f, url=None) if f.name in secret else f for f in listing.files]
            lock.changed = True
        return listing

    def list_files() -> Listing:
        found = urls(mirrored(place, mirror))
        return hide_secrets(Listing([Remote(_own_location(url, lock), url=url) for url in found]))

    @cache
    def signed() -> dict[str, str]:
        if not hidden.exists():  # The lock file has come from another machine.
            list_files()
        return record.urls if (record := find_record(hidden, SignedUrls)) else {}

    def url_of(_: Listing, file: Remote) -> str:
        if (url := file.url or signed().get(file.name)) is None:
            raise UsageError(f"{web.redact(place)} no longer lists {file.name}. {RELIST}")
        return mirrored(url, mirror)

    if key in lock.pins.listings:  # Up to e90833e, the lock file held signatures too.
        hide_secrets(lock.pins.listings[key])
    return [RemoteSource(key, "", list_files, url_of, is_list=True)]


def filesystem_origin(url: str, any_format: bool) -> RemoteSource:
    protocol, _, rest = url.partition("://")
    authority, _, inside = rest.partition("/")
    if glob.has_magic(authority):
        raise UsageError(f"{web.redact(url)} has a pattern in its host or bucket. Name one.")
    folder = f"{protocol}/{_host(url)}".rstrip("/")
    fixed = "/".join(takewhile(lambda part: not glob.has_magic(part), inside.split("/")))

    def list_files() -> Listing:
        filesystem, path = open_filesystem(url)
        try:
            patterned = glob.has_magic(path)
            named = patterned or filesystem.isfile(path)
            entries = (filesystem.glob if named else filesystem.find)(path, detail=True)
        except Exception as error:  # Each of fsspec's file systems raises its own errors.
            raise filesystem_error(url, error) from None
        # A bucket is part of a file system's paths, while a host is not.
        bucket = path.rstrip("/").removesuffix(inside.rstrip("/")).strip("/")
        files = {
            name.lstrip("/").removeprefix(bucket).lstrip("/"): info
            for name, info in entries.items()
            if info["type"] == "file" and not name.endswith("/")
        }
        chosen = [
            n for n in files if (is_matched(n, path) if named else is_data_name(n, any_format))
        ]
        chosen = chosen or list(filter(is_packed_name, files))
        if not chosen:
            raise UsageError(f"{web.redact(url)} matches no data file. Check the URL.")
        return Listing(
            [Remote(n, files[n]["size"], version=describe_object(files[n])) for n in chosen],
            passed_over=sorted(files.keys() - set(chosen)),
        )

    return RemoteSource(
        f"files {web.redact(url)}{' in any format' if any_format else ''}",
        folder,
        list_files,
        lambda listing, file: f"{protocol}://{authority}/{file.name}",
        root=f"{folder}/{fixed}",
    )

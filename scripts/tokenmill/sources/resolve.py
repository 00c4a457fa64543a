"""Turn one source's settings into its files, each with a name, in the order they are read."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tokenmill import web
from tokenmill.config.model import Source
from tokenmill.errors import TokenmillError, UsageError, name_some
from tokenmill.files import stamp, text_hash
from tokenmill.readers.names import held_out_notice
from tokenmill.sections import listed
from tokenmill.sources.cards import Choice, held_out_by_card
from tokenmill.sources.estimates import file_tokens
from tokenmill.sources.fetched import suspect_path
from tokenmill.sources.hub import hub_origin
from tokenmill.sources.local import find_files, passed_over_notice
from tokenmill.sources.lockfile import PROBES_AT_ONCE, LockFile, Remote, RemoteSource
from tokenmill.sources.model import InputFile
from tokenmill.sources.presets import DEMO, preset_origin
from tokenmill.sources.tokenized import find_tokenized, index_stamp
from tokenmill.sources.urls import filesystem_origin, list_origins, location, url_origin

AUTO_MARGIN = 1.15


@dataclass
class Resolved:
    files: list[InputFile] = field(default_factory=list)
    available: int = 0
    skipped: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    revision: str | None = None
    text_field: str = "text"
    root: str = ""  # The folder that the files' names are relative to.
    names: dict[str, str] = field(default_factory=dict)  # The name of every path that is listed.


def _origins(source: Source, lock: LockFile) -> tuple[list[RemoteSource], list[str]]:
    """The remote origins, and the local patterns."""
    entries, any_format = listed(source.files), source.format is not None
    if source.preset:
        return [preset_origin(source.preset, source)], []
    if source.hub:
        by_name = source.config, source.split, any_format
        return [hub_origin(source.hub, source.revision, source.mirror, entries, *by_name)], []
    if source.url_list:
        return list_origins(source.url_list, source.mirror, lock), []
    if source.tokenized:
        return [], [
            path for pattern in listed(source.tokenized) for path in find_tokenized(pattern)
        ]
    origins, patterns = [], []
    for entry in entries:
        if hub := re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", entry):
            revision = unquote(hub[2]) if hub[2] else source.revision
            origins.append(
                hub_origin(hub[1], revision, source.mirror, [hub[3]], any_format=any_format)
            )
        elif web.is_http(entry):
            origins.append(url_origin(entry, source.mirror, lock))
        elif entry.startswith("file://"):
            patterns.append(unquote(urlsplit(entry).path))
        elif web.is_url(entry):
            origins.append(filesystem_origin(entry, any_format))
        else:
            patterns.append(entry)
    return origins, patterns


def canonical_path(path: str, here: str) -> str:
    """One spelling for each file: relative inside the working directory, absolute outside."""
    whole = os.path.normpath(os.path.join(here, path))
    return "." if whole == here else whole.removeprefix(here.rstrip("/") + "/")


def resolve(
    source: Source,
    lock: LockFile,
    downloads: str,
    own_folders: set[str],
    tokens_wanted: float,
    every_split: bool = False,
) -> Resolved:
    result, here = Resolved(), os.getcwd()
    candidates: dict[str, tuple[Remote, str] | None] = {}
    roots = []
    origins, patterns = _origins(source, lock)
    for origin in origins:
        listing = origin.list_files() if origin.key in DEMO else lock.listing(origin)
        result.revision, result.text_field = listing.revision, origin.text_field
        result.notices += listing.notices
        for remote in listing.files:
            relative = os.path.join(origin.folder, remote.name)
            if relative.startswith("/") or ".." in relative.split("/") or "\0" in relative:
                raise TokenmillError(f"the listed name {remote.name!r} leaves the download folder.")
            path, url = os.path.join(downloads, relative), origin.url_of(listing, remote)
            earlier = candidates.setdefault(canonical_path(path, here), (remote, url))
            if earlier and earlier[1] != url:
                raise UsageError(
                    f"two different URLs would both be saved as {path}: they differ only in "
                    "revision, scheme or signature. List one, or download them and use `files`."
                )
            root = os.path.join(downloads, origin.root or origin.folder)
            roots.append(os.path.dirname(path) if remote.url or root == path else root)
    choice = Choice(source.split, source.config, every_split)
    local = [find_files(p, source.format is not None, choice, own_folders) for p in patterns]
    if source.split and not (source.hub or source.preset or any(f.has_splits for f in local)):
        raise UsageError(
            "`split` applies to presets, hub data sets, their clones and save_to_disk folders. "
            "Here, name the split's own files under `files`."
        )
    if source.config and not (source.hub or any(found.has_configs for found in local)):
        raise UsageError("`config` belongs to a `hub` data set, or a clone of one. Remove it.")
    for found in local:
        candidates |= {canonical_path(path, here): None for path in found.files}
        roots.append(found.root)
        result.notices += passed_over_notice(found.passed_over)
        if not source.split and (held := held_out_by_card(found.root, found.files)):
            result.notices.append(
                f"test or validation data by its card, but read for training: {name_some(held)}. "
                "Name the card's own folder, or only the other files"
            )
        if found.not_chosen:
            left = name_some(found.not_chosen)
            result.notices.append(f"left out, as its card puts them in no chosen split: {left}")

    root = os.path.commonpath({os.path.abspath(root) for root in set(roots)})
    if source.root is not None:
        root = _stated_root(source.root, downloads, candidates)
    result.root = canonical_path(root, here)
    paths = {name_under(root, os.path.join(here, path)): path for path in candidates}
    repeats = _second_names({name: path for name, path in paths.items() if not candidates[path]})
    result.names = {path: repeats.get(name, name) for name, path in paths.items()}
    for pattern in source.skip:
        gone = _skipped(pattern, paths, candidates)
        if not gone:
            result.notices.append(f"`skip` names {pattern!r}, which matches no file")
        result.skipped += sorted(gone)
        for name in gone:
            del paths[name]
    if pairs := [
        f"{paths.pop(name)} is {first}" for name, first in repeats.items() if name in paths
    ]:
        result.notices.append(f"passed over, as links to files that are listed: {name_some(pairs)}")
    if not paths:
        raise UsageError("no file is left to read. Check `skip`.")
    result.available = len(paths)
    if not (source.preset or source.split):
        result.notices += held_out_notice(sorted(paths))

    def take(names: list[str]) -> list[InputFile]:
        return _describe({name: paths[name] for name in names}, candidates, lock)

    # Ranking by hash spreads a subset over the source, and a larger subset holds a smaller one.
    ranked = sorted(paths, key=text_hash)
    if source.max_files == "auto":
        needed = tokens_wanted * AUTO_MARGIN
        for start in range(0, len(ranked), PROBES_AT_ONCE):
            for file in take(ranked[start : start + PROBES_AT_ONCE]) if needed > 0 else []:
                if needed > 0:
                    result.files.append(file)
                    needed -= file_tokens(file)
    else:
        result.files = take(ranked[: source.max_files])
    # Files outside `root` were added later, so they must not come before the others.
    result.files.sort(key=lambda file: (file.name.startswith("../"), file.name))
    for file in result.files if source.tokenized else ():
        file.index_stamp = index_stamp(file.path)
    if empty := [file.name for file in result.files if file.size == 0]:
        result.notices.append(f"empty, as a failed export may leave them: {name_some(empty, 40)}")
    return result


def name_under(root: str, path: str) -> str:
    """A file's name within its source. Both arguments are absolute."""
    inside = path.removeprefix(root.rstrip("/") + "/")
    return inside if inside != path else os.path.relpath(path, root)


def _stated_root(typed: str, downloads: str, paths: Collection[str]) -> str:
    folder = os.path.join(downloads, location(typed.rstrip("/"))) if web.is_http(typed) else typed
    root = os.path.abspath(os.path.expanduser(folder))
    if all(name_under(root, os.path.abspath(path)).startswith("../") for path in paths):
        raise UsageError(
            f"`root` is {web.redact(typed)}, but none of the files is under it. Name a folder "
            f"above one of them, such as {os.path.dirname(next(iter(paths))) or '.'}."
        )
    return root


def _second_names(paths: dict[str, str]) -> dict[str, str]:
    """The further names that symbolic links give to a listed file, each with its first name."""
    real_folder = cache(os.path.realpath)
    names_of: dict[str, list[str]] = {}
    for name, path in paths.items():
        folder, base = os.path.split(path)
        real = os.path.realpath(path) if os.path.islink(path) else f"{real_folder(folder)}/{base}"
        names_of.setdefault(real, []).append(name)
    repeats: dict[str, str] = {}
    for names in (names for names in names_of.values() if len(names) > 1):
        first, *others = sorted(
            names, key=lambda name: (name.startswith("../"), _links_in(paths[name]), name)
        )
        repeats |= dict.fromkeys(others, first)
    return repeats


def _links_in(path: str) -> int:
    return sum(step.is_symlink() for step in (Path(path), *Path(path).parents))


def _skipped(
    pattern: str, paths: dict[str, str], remotes: dict[str, tuple[Remote, str] | None]
) -> list[str]:
    """A file can be named as any message spells it: by its name, its path or its URL."""
    if web.is_url(pattern):
        urls = {name: found[1] for name, path in paths.items() if (found := remotes[path])}
        exact = [name for name, url in urls.items() if url == pattern]
        return exact or [name for name, url in urls.items() if web.redact(url) == pattern]
    matches, ending = re.compile(translate(pattern)).match, f"/{pattern.removeprefix('./')}"
    return [
        name
        for name, path in paths.items()
        if path == pattern or f"/{path}".endswith(ending) or matches(name) or matches(path)
    ]


def _is_suspect(path: str, checksum: str | None) -> bool:
    return not checksum and suspect_path(Path(path)).exists()


def _describe(
    paths: dict[str, str], remotes: dict[str, tuple[Remote, str] | None], lock: LockFile
) -> list[InputFile]:
    chosen = {path: found for path in paths.values() if (found := remotes[path])}
    lock.pin(list(chosen.values()))
    lock.pin_again([pair for path, pair in chosen.items() if _is_suspect(path, pair[0].checksum)])
    files = []
    for name, path in paths.items():
        if not path.isascii() and re.search("[\udc80-\udcff]", path):
            raise UsageError(f"the file name {path!r} is not UTF-8. Rename the file.")
        if path in chosen:
            remote, url = chosen[path]
            lock.claim(path, remote.version or "")
            files.append(
                InputFile(name, path, remote.size, remote.version or "", url, remote.checksum)
            )
        elif local := stamp(path):
            files.append(InputFile(name, path, int(local.partition(":")[0]), local))
        else:
            raise UsageError(f"{path} is missing, or a broken link. Restore it, or `skip` it.")
    return files

"""Turn one source's settings into its files, each with a name, in the order they are read."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tokenmill.base import web
from tokenmill.base.errors import Problems, TokenmillError, UsageError, name_some, suggest
from tokenmill.base.files import stamp, text_hash
from tokenmill.base.sections import listed
from tokenmill.config.model import Source
from tokenmill.readers.names import HELD_OUT, passed_over_in, passed_over_notice
from tokenmill.sources import doubts
from tokenmill.sources.cards import Choice, held_out_by_card
from tokenmill.sources.estimates import file_tokens
from tokenmill.sources.fetched import suspect_path
from tokenmill.sources.hub import hub_origin
from tokenmill.sources.local import Found, find_files
from tokenmill.sources.lockfile import PROBES_AT_ONCE, Listing, LockFile, Remote, RemoteSource
from tokenmill.sources.model import InputFile
from tokenmill.sources.presets import DEMO, preset_origin
from tokenmill.sources.tokenized import find_tokenized, index_stamp
from tokenmill.sources.urls import filesystem_origin, list_origins, location, url_origin

AUTO_MARGIN = 1.15
MOST_SUGGESTED = 5000  # Looking for a near name among more would take seconds.
Remotes = dict[str, tuple[Remote, str] | None]  # By path: the pin and the URL, or None if local.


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


def _origins(
    source: Source, lock: LockFile, downloads: str
) -> tuple[list[RemoteSource], list[str]]:
    """The remote origins, and the local patterns."""
    entries, any_format = listed(source.files), source.format is not None
    if source.preset:
        return [preset_origin(source.preset, source)], []
    if source.hub:
        by_name = source.config, source.split, any_format
        return [hub_origin(source.hub, source.revision, source.mirror, entries, *by_name)], []
    if source.url_list:
        return list_origins(source.url_list, source.mirror, lock, downloads), []
    if source.tokenized:
        return [], listed(source.tokenized)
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


@dataclass
class _Listed:
    """All that a source's entries lead to, by canonical path."""

    files: Remotes = field(default_factory=dict)
    unread: set[str] = field(default_factory=set)
    held_by_card: set[str] = field(default_factory=set)
    roots: set[str] = field(default_factory=set)

    def add_remote(self, origin: RemoteSource, listing: Listing, downloads: str) -> None:
        here, folder = os.getcwd(), os.path.join(downloads, origin.folder)
        for remote in listing.files:
            relative = os.path.join(origin.folder, remote.name)
            if relative.startswith("/") or ".." in relative.split("/") or "\0" in relative:
                raise TokenmillError(f"the listed name {remote.name!r} leaves the download folder.")
            path, url = os.path.join(downloads, relative), origin.url_of(listing, remote)
            earlier = self.files.setdefault(canonical_path(path, here), (remote, url))
            if earlier and earlier[1] != url:
                raise UsageError(
                    f"two different URLs would both be saved as {path}: they differ only in "
                    "revision, scheme or signature. List one, or download them and use `files`."
                )
            root = os.path.join(downloads, origin.root or origin.folder)
            self.roots.add(os.path.dirname(path) if origin.is_list or root == path else root)
        unread = listing.passed_over or passed_over_in(listing.notices)
        self.unread.update(canonical_path(f"{folder}/{name}", here) for name in unread)

    def add_local(self, found: Found, source: Source) -> None:
        here = os.getcwd()
        self.files |= {canonical_path(path, here): None for path in found.files}
        self.unread.update(canonical_path(p, here) for p in found.passed_over if p[-1] != "/")
        self.roots.update(map(os.path.dirname, found.files) if source.tokenized else [found.root])
        held = [] if source.split else held_out_by_card(found.root, found.files)
        self.held_by_card.update(canonical_path(path, here) for path in held)


def _list(
    source: Source, lock: LockFile, downloads: str, own: set[str], choice: Choice, result: Resolved
) -> _Listed:
    everything, (origins, patterns) = _Listed(), _origins(source, lock, downloads)
    for origin in origins:
        listing = origin.list_files() if origin.key in DEMO else lock.listing(origin)
        result.revision, result.text_field = listing.revision, origin.text_field
        result.notices += [text for text in listing.notices if not passed_over_in([text])]
        everything.add_remote(origin, listing, downloads)
    if source.tokenized:
        local = [find_tokenized(pattern, own) for pattern in patterns]
    else:
        local = [find_files(each, source.format is not None, choice, own) for each in patterns]
    if source.split and not (source.hub or source.preset or any(f.has_splits for f in local)):
        raise UsageError(
            "`split` applies to presets, hub data sets, their clones and save_to_disk folders. "
            "Here, name the split's own files under `files`."
        )
    if source.config and not (source.hub or any(found.has_configs for found in local)):
        raise UsageError("`config` belongs to a `hub` data set, or a clone of one. Remove it.")
    for found in local:
        everything.add_local(found, source)
        if found.not_chosen:
            left = name_some(found.not_chosen)
            result.notices.append(f"left out, as its card puts them in no chosen split: {left}")
    everything.unread -= everything.files.keys()
    return everything


def _naming(
    source: Source, root: str, paths: dict[str, str], everything: _Listed
) -> Callable[[str], bool]:
    """Tells whether an entry names a file itself, or has a word that asks for test data."""
    entries = [os.path.expanduser(entry) for entry in listed(source.tokenized or source.files)]
    literal = {*entries, *(canonical_path(entry, os.getcwd()) for entry in entries)}

    @cache
    def asked_for() -> set[str]:
        patterns = []
        for entry in entries:
            below = entry if source.hub else name_under(root, os.path.abspath(entry))
            if HELD_OUT.search(f"{below.lower()}.".replace("*", ".")):
                patterns.append(entry)
        return {name for each in patterns for name in _matched(each, paths, everything.files)}

    def is_named(name: str) -> bool:
        remote = everything.files[path := paths[name]]
        spellings = [path, path.removesuffix(".bin")]
        if remote:
            spellings += [remote[0].name, remote[1]]
        return not literal.isdisjoint(spellings) or name in asked_for()

    return is_named


def _doubts(
    source: Source, root: str, paths: dict[str, str], everything: _Listed
) -> Iterator[doubts.Doubt]:
    is_named = _naming(source, root, paths, everything)
    # A split that the user has chosen may well be one that is named like a test set.
    is_meant = (lambda _: True) if source.split else is_named
    found = list(doubts.misread(source, list(paths), is_meant))
    yield from found
    said = {name for doubt in found for name in doubt.names}
    held = [name for name, path in paths.items() if path in everything.held_by_card]
    is_mixed = source.weight != 0 and len(held) < len(paths)
    if is_mixed and (held := [name for name in held if name not in said and not is_named(name)]):
        cause = f"its card calls these test or validation data: {name_some(held)}"
        yield doubts.Doubt(cause, held, "name the card's own folder")


def _take(
    source: Source, paths: dict[str, str], remotes: Remotes, lock: LockFile, tokens_wanted: float
) -> list[InputFile]:
    """The files that `max_files` chooses."""
    # Ranking by hash spreads a subset over the source, and a larger subset holds a smaller one.
    ranked = sorted(paths, key=text_hash)
    if source.max_files != "auto":
        return _describe(ranked[: source.max_files], paths, remotes, lock)
    files, needed = [], tokens_wanted * AUTO_MARGIN
    for start in range(0, len(ranked), PROBES_AT_ONCE):
        if needed <= 0:
            break
        for file in _describe(ranked[start : start + PROBES_AT_ONCE], paths, remotes, lock):
            if needed > 0:
                files.append(file)
                needed -= file_tokens(file)
    return files


def resolve(
    source: Source,
    lock: LockFile,
    downloads: str,
    own_folders: set[str],
    tokens_wanted: float,
    is_evaluation: bool = False,
) -> Resolved:
    """Evaluation files are read with all their splits, and no harm is done by reading one twice."""
    result, here, problems = Resolved(), os.getcwd(), Problems()
    choice = Choice(source.split, source.config, is_evaluation)
    everything = _list(source, lock, downloads, own_folders, choice, result)
    root = os.path.commonpath({os.path.abspath(root) for root in everything.roots})
    if source.root is not None:
        root = _stated_root(source.root, downloads, everything.files)
    result.root = canonical_path(root, here)
    paths, unread = (
        {name_under(root, os.path.join(here, path)): path for path in some}
        for some in (everything.files, sorted(everything.unread))
    )
    repeats = _second_names({n: path for n, path in paths.items() if not everything.files[path]})
    result.names = {path: repeats.get(name, name) for name, path in paths.items()}
    every_path = paths | unread
    for pattern in source.skip:
        if not (gone := _matched(pattern, every_path, everything.files)):
            remedy = suggest(os.path.basename(pattern), list(every_path)[:MOST_SUGGESTED])
            problems.append(
                f"`skip` names {web.redact(pattern)!r}, which matches no file. {remedy}"
            )
        result.skipped += sorted(name for name in gone if paths.pop(name, 0) or unread.pop(name, 0))
    pairs = [f"{paths.pop(name)} is {first}" for name, first in repeats.items() if name in paths]
    if pairs:
        result.notices.append(f"passed over, as links to files that are listed: {name_some(pairs)}")
    if not paths:
        raise UsageError("no file is left to read. Check `skip`.")
    result.available = len(paths)
    result.notices += passed_over_notice(unread)
    result.files = _take(source, paths, everything.files, lock, tokens_wanted)
    # Files outside `root` were added later, so they must not come before the others.
    result.files.sort(key=lambda file: (file.name.startswith("../"), file.name))
    found = list(doubts.unread(source, list(unread)))
    if not (is_evaluation or source.preset):
        found += [*_doubts(source, root, paths, everything), *doubts.merges(result.files)]
    problems += [doubts.refusal(doubt, source.skip, every_path) for doubt in found]
    problems.raise_any()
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


def _matched(pattern: str, paths: dict[str, str], remotes: Remotes) -> list[str]:
    """The names of the files that a pattern, a folder, the end of a path or a URL stands for."""
    if web.is_url(pattern):
        urls = {name: found[1] for name, path in paths.items() if (found := remotes.get(path))}
        exact = [name for name, url in urls.items() if url == pattern]
        return exact or [name for name, url in urls.items() if web.redact(url) == pattern]
    whole = canonical_path(os.path.expanduser(pattern), os.getcwd())
    matches = re.compile(f"{translate(pattern)}|{translate(whole)}").match
    ending = f"/{pattern.removeprefix('./').rstrip('/')}"
    files = [
        name
        for name, path in paths.items()
        if path in (pattern, whole) or f"/{path}".endswith(ending) or matches(name) or matches(path)
    ]
    return files or [
        name
        for name, path in paths.items()
        if path.startswith(f"{whole}/")
        or f"{ending}/" in f"/{name}"
        or f"/{path}".endswith(f"{ending}.bin")  # This is how a Megatron prefix is named.
    ]


def _describe(
    names: list[str], paths: dict[str, str], remotes: Remotes, lock: LockFile
) -> list[InputFile]:
    paths = {name: paths[name] for name in names}
    chosen = {path: found for path in paths.values() if (found := remotes[path])}
    lock.pin(list(chosen.values()))
    unverified = (path for path, (remote, _) in chosen.items() if not remote.checksum)
    lock.pin_again([chosen[path] for path in unverified if suspect_path(Path(path)).exists()])
    files = []
    for name, path in paths.items():
        if not path.isascii() and re.search("[\udc80-\udcff]", path):
            raise UsageError(f"the file name {path!r} is not UTF-8. Rename the file.")
        if path in chosen:
            remote, url = chosen[path]
            version = remote.version or ""
            lock.claim(path, version)
            files.append(InputFile(name, path, remote.size, version, url, remote.checksum))
        elif local := stamp(path):
            files.append(InputFile(name, path, int(local.partition(":")[0]), local))
        else:
            raise UsageError(f"{path} is missing, or a broken link. Restore it, or `skip` it.")
    return files

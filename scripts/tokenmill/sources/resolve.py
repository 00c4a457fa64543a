"""From a source's settings to its files, in input order."""

import os
import re
from dataclasses import dataclass, field
from fnmatch import translate
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tokenmill import web
from tokenmill.config.model import Source, listed
from tokenmill.errors import TokenmillError, UsageError, name_some
from tokenmill.files import stamp, text_hash
from tokenmill.plan.model import InputFile, Plan
from tokenmill.plan.records import suspect_path
from tokenmill.sources.estimates import file_tokens
from tokenmill.sources.hub import hub_origin
from tokenmill.sources.local import find_files, passed_over_notice
from tokenmill.sources.lockfile import PROBES_AT_ONCE, LockFile, Origin, Remote
from tokenmill.sources.presets import DEMO, preset_origin
from tokenmill.sources.urls import filesystem_origin, list_origins, url_origin

AUTO_MARGIN = 1.15


@dataclass
class Resolved:
    files: list[InputFile] = field(default_factory=list)
    available: int = 0
    skipped: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    revision: str | None = None
    text_field: str = "text"


def _origins(source: Source) -> tuple[list[Origin], list[str]]:
    """The remote origins, and the local patterns."""
    entries, any_format = listed(source.files), source.format is not None
    if source.preset:
        return [preset_origin(source.preset, source)], []
    if source.hub:
        by_name = source.config, source.split, any_format
        return [hub_origin(source.hub, source.revision, source.mirror, entries, *by_name)], []
    if source.url_list:
        return list_origins(source.url_list, source.mirror), []
    origins, patterns = [], []
    for entry in entries:
        if hub := re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", entry):
            revision = unquote(hub[2]) if hub[2] else source.revision
            origins.append(
                hub_origin(hub[1], revision, source.mirror, [hub[3]], any_format=any_format)
            )
        elif web.is_http(entry):
            origins.append(url_origin(entry, source.mirror))
        elif entry.startswith("file://"):
            patterns.append(unquote(urlsplit(entry).path))
        elif web.is_url(entry):
            origins.append(filesystem_origin(entry, any_format))
        else:
            patterns.append(entry)
    return origins, patterns


def spelled_once(path: str, here: str) -> str:
    """One spelling for each file: relative inside the working directory, absolute outside."""
    return os.path.normpath(os.path.join(here, path)).removeprefix(here.rstrip("/") + "/")


def resolve(
    source: Source, lock: LockFile, downloads: str, ours: set[str], tokens_wanted: float
) -> Resolved:
    result, here = Resolved(), os.getcwd()
    candidates: dict[str, tuple[Remote, str] | None] = {}
    roots = []
    origins, patterns = _origins(source)
    for origin in origins:
        listing = origin.list_files() if origin.key in DEMO else lock.listing(origin)
        result.revision, result.text_field = listing.revision, origin.text_field
        result.notices += listing.notices
        for remote in listing.files:
            relative = os.path.join(origin.folder, remote.name)
            if relative.startswith("/") or ".." in relative.split("/") or "\0" in relative:
                raise TokenmillError(f"the listed name {remote.name!r} leaves the download folder.")
            path, url = os.path.join(downloads, relative), origin.url_of(listing, remote)
            earlier = candidates.setdefault(spelled_once(path, here), (remote, url))
            if earlier and earlier[1] != url:
                raise UsageError(
                    f"two different URLs would both be saved as {path}: they differ only in "
                    "revision, scheme or signature. List one, or download them and use `files`."
                )
            root = os.path.join(downloads, origin.root or origin.folder)
            roots.append(os.path.dirname(path) if remote.url or root == path else root)
    local = [find_files(p, source.format is not None, source.split, ours) for p in patterns]
    if source.split and not (source.hub or source.preset or any(f.has_splits for f in local)):
        raise UsageError(
            "`split` applies to presets, hub data sets and save_to_disk folders. Here, name the "
            "split's own files under `files`."
        )
    for found in local:
        candidates |= {spelled_once(path, here): None for path in found.files}
        roots.append(found.root)
        result.notices += passed_over_notice(found.passed_over)

    root = os.path.commonpath({os.path.abspath(root) for root in set(roots)}).rstrip("/") + "/"
    paths = {os.path.join(here, path).removeprefix(root): path for path in candidates}
    for pattern in source.skip:
        gone = _skipped(pattern, paths, candidates)
        if not gone:
            result.notices.append(f"`skip` names {pattern!r}, which matches no file")
        result.skipped += sorted(gone)
        for name in gone:
            del paths[name]
    if not paths:
        raise UsageError("no file is left to read. Check `skip`.")
    result.available = len(paths)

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
    result.files.sort(key=lambda file: file.name)
    if empty := [file.name for file in result.files if file.size == 0]:
        result.notices.append(f"empty, as a failed export may leave them: {name_some(empty, 40)}")
    return result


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


def clear_suspects(plan: Plan) -> None:
    """Only a real run may: after a mere look, the next run must still ask for a repair."""
    for file in (file for shard in plan.shards.values() for file in shard.files):
        if file.url and _is_suspect(file.path, file.checksum):
            if file.stamp.endswith(":"):  # its host marks no versions: only fetching can tell
                Path(file.path).unlink(missing_ok=True)
            suspect_path(Path(file.path)).unlink(missing_ok=True)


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

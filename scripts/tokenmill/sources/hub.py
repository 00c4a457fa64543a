"""List a data set on the Hugging Face hub, and pin it to a commit."""

import glob
import re
from functools import partial
from itertools import takewhile
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from tokenmill.base import web
from tokenmill.base.errors import TokenmillError, UsageError, suggest
from tokenmill.readers.names import is_data_name, is_packed_name
from tokenmill.sources.local import is_matched
from tokenmill.sources.lockfile import Listing, Remote, RemoteSource


def _on_same_host(following: str, asked: str) -> str:
    """A mirror may pass on the hub's own link to the next page. Only its query is needed."""
    return urlsplit(asked)._replace(query=urlsplit(following).query).geturl()


def _tree(endpoint: str, repo: str, revision: str, folder: str) -> list[Remote]:
    place = f"{endpoint}/api/datasets/{repo}/tree/{quote(revision, safe='')}/{quote(folder)}"
    url, files = f"{place.rstrip('/')}?recursive=true", []
    with web.new_session() as session:
        while url:
            reply = web.with_retries(partial(web.send, session, "GET", url))
            try:
                files += [_remote(entry) for entry in reply.json() if entry["type"] == "file"]
            except (ValueError, KeyError, TypeError):
                raise TokenmillError(
                    f"{web.redact(place)} is not a hub listing. Check the mirror."
                ) from None
            following = reply.links.get("next", {}).get("url")
            url = _on_same_host(following, url) if following else ""
    return files


def _remote(entry: dict[str, Any]) -> Remote:
    stored = entry.get("lfs") or entry
    checksum = f"{'git' if stored is entry else 'sha256'}:{stored['oid']}"
    return Remote(entry["path"], stored["size"], checksum, checksum)


def _stay_on_host(reply: Any) -> None:
    if following := reply.links.get("next", {}).get("url"):
        reply.headers["Link"] = f'<{_on_same_host(following, str(reply.url))}>; rel="next"'


def _file_url(endpoint: str, repo: str, revision: str, name: str) -> str:
    return f"{endpoint}/datasets/{repo}/resolve/{quote(revision, safe='')}/{quote(name)}"


def _by_patterns(
    endpoint: str, repo: str, revision: str, patterns: list[str], any_format: bool
) -> Listing:
    from fsspec.utils import glob_translate

    trees: dict[str, list[Remote]] = {}
    found: dict[str, Remote] = {}
    seen: set[str] = set()
    for pattern in (pattern.removeprefix("./").strip("/") for pattern in patterns):
        folder = "/".join(takewhile(lambda part: not glob.has_magic(part), pattern.split("/")[:-1]))
        if folder not in trees:
            trees[folder] = _tree(endpoint, repo, revision, folder)
        matches, matched = re.compile(glob_translate(pattern)).match, {}
        for file in trees[folder]:
            if matches(file.name):
                wanted = is_matched(file.name, pattern)
            elif file.name.startswith(f"{pattern}/"):
                wanted = is_data_name(file.name, any_format)
            else:
                continue
            seen.add(file.name)
            if wanted:
                matched[file.name] = file
        packed = (file for file in trees[folder] if file.name.startswith(f"{pattern}/"))
        matched = matched or {file.name: file for file in packed if is_packed_name(file.name)}
        if not matched:
            example = f" It has files like {trees[folder][-1].name}." if trees[folder] else ""
            raise UsageError(f"{pattern} matches no data file of {repo}. Check it.{example}")
        found |= matched
    return Listing(list(found.values()), passed_over=sorted(seen - found.keys()))


def _commit(url: str) -> str | None:
    """A renamed repository redirects first, and only the last reply of the hub names the commit."""
    for _ in range(5):
        reply = web.request("HEAD", url, follow=False)
        if "X-Repo-Commit" in reply.headers or not reply.is_redirect:
            break
        url = urljoin(url, reply.headers["Location"])
    return reply.headers.get("X-Repo-Commit")


def _by_name(
    endpoint: str, repo: str, revision: str, config: str | None, split: str
) -> list[Remote]:
    """`datasets` knows how a card maps configs and splits to files. It reads none of them here."""
    web.share_certificates()
    import datasets
    from huggingface_hub import get_session

    # The client is that of httpx from huggingface_hub 1, and that of requests before.
    client: Any = get_session()
    if hasattr(client, "event_hooks"):
        client.event_hooks["response"] = [_stay_on_host]
    else:
        client.hooks["response"] = [lambda reply, **_: _stay_on_host(reply)]
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    datasets.disable_progress_bars()
    try:
        splits = datasets.load_dataset_builder(repo, config, revision=revision).config.data_files
    except Exception as error:  # `datasets` raises a dozen kinds of error here.
        cause = web.redact(str(error) or repr(error)).splitlines()[0].rstrip(".")
        raise UsageError(
            f"{repo}: {cause}. Check `config`, or name the data with `files`."
        ) from None
    if split not in splits:
        raise UsageError(f"{repo} has no split {split!r}. {suggest(split, map(str, splits))}")
    names = {re.sub(r"^hf://datasets/[^@]*@[^/]*/", "", str(file)) for file in splits[split]}
    parents = [name.split("/")[:-1] for name in names]
    common = takewhile(lambda parts: len(set(parts)) == 1, zip(*parents, strict=False))
    entries = _tree(endpoint, repo, revision, "/".join(parts[0] for parts in common))
    files = [file for file in entries if file.name in names]
    if len(files) != len(names):
        raise TokenmillError(f"{repo}: its listing lacks files that its card names. Use `files`.")
    return files


def hub_origin(
    repo: str,
    revision: str | None,
    mirror: str | None,
    patterns: list[str],
    config: str | None = None,
    split: str | None = None,
    any_format: bool = False,
) -> RemoteSource:
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repo):
        raise UsageError(f"{repo!r} is not a hub id. Write it like allenai/c4.")
    endpoint, wanted = (mirror or web.hub_endpoint()).rstrip("/"), revision or "main"

    def list_files() -> Listing:
        if patterns:
            listing = _by_patterns(endpoint, repo, wanted, patterns, any_format)
        elif endpoint != web.hub_endpoint():
            raise UsageError(
                f"{repo} is looked up by name, and `datasets` does that only at HF_ENDPOINT. "
                "Set that variable in place of `mirror`, or name the data with `files`."
            )
        else:
            listing = Listing(_by_name(endpoint, repo, wanted, config, split or "train"))
        listing.revision = _commit(_file_url(endpoint, repo, wanted, listing.files[0].name))
        if listing.revision is None:
            listing.revision = wanted
            listing.notices.append(f"the host names no commit, so only checksums pin {repo}")
        return listing

    what = " ".join(patterns) or f"config={config or 'default'} split={split or 'train'}"
    return RemoteSource(
        f"hub {repo}@{wanted} {what}{' in any format' if any_format else ''}",
        f"hub/{repo}",
        list_files,
        lambda listing, file: _file_url(endpoint, repo, listing.revision or wanted, file.name),
    )

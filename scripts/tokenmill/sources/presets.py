"""Corpora that have a name: C4, RedPajama, FineWeb, FineMath, DCLM, and the demo's text."""

import platform
import re
from collections import Counter
from contextlib import suppress
from urllib.parse import quote, urlsplit

from tokenmill.base import web
from tokenmill.base.errors import TokenmillError, UsageError, name_some, suggest
from tokenmill.config.model import Source
from tokenmill.sources.hub import hub_origin
from tokenmill.sources.lockfile import Listing, Remote, RemoteSource
from tokenmill.sources.urls import read_lines

C4 = ("en", "en.noblocklist", "en.noclean", "realnewslike")
REDPAJAMA = "https://data.together.xyz/redpajama-data-1T/v1.0.0"
REDPAJAMA_V2 = "https://data.together.xyz/redpajama-data-v2/v1.0.0"
DOMAINS = ("arxiv", "c4", "common_crawl", "github", "stackexchange", "wikipedia")
CEPE_NAMES = {"cc": "common_crawl", "c4-rp": "c4", "wiki": "wikipedia"}
FINEWEBS = ("fineweb", "fineweb-edu")
FINEWEB_SAMPLES = ("10BT", "100BT", "350BT")
FINEMATH = ("finemath/3plus", "finemath/4plus")
DEMO = ("python/docs", "python/source")
DEMO_FILES = 2
DEMO_SCHEME = "demo://"
NAMES = (
    *(f"c4/{config}" for config in (*C4, "multilingual/LANGUAGE")),
    *(f"redpajama/{domain}" for domain in DOMAINS),
    "redpajama-v2/LANGUAGE/SNAPSHOT",
    *FINEWEBS,
    *(f"{name}/{part}" for name in FINEWEBS for part in (*FINEWEB_SAMPLES, "CC-MAIN-YYYY-WW")),
    "fineweb-2/LANG_Script",
    *FINEMATH,
    "dclm",
    *DEMO,
)


def _c4(config: str, source: Source) -> RemoteSource:
    split = source.split or "train"
    if split not in ("train", "validation"):
        raise UsageError(f"C4 has no split {split!r}. {suggest(split, ('train', 'validation'))}")
    if config in C4:
        pattern = f"{config}/c4-{split}.*.json.gz"
    else:
        language = config.removeprefix("multilingual/").replace("en-multi", "en")
        language += "" if split == "train" else f"-{split}"
        pattern = f"multilingual/c4-{language}.tfrecord-*.json.gz"
    return hub_origin("allenai/c4", source.revision, source.mirror, [pattern])


def _hub_files(preset: str, split: str) -> tuple[str, str] | None:
    """The data set and the pattern of a preset's files, if it is one of the hub's web corpora."""
    family, _, part = preset.partition("/")
    if preset in FINEWEBS:  # The samples repeat documents of data/, so they must stay out.
        return f"HuggingFaceFW/{family}", "data/*/*.parquet"
    if family in FINEWEBS and part in FINEWEB_SAMPLES:
        return f"HuggingFaceFW/{family}", f"sample/{part}/*.parquet"
    if family in FINEWEBS and re.fullmatch(r"CC-MAIN-\d{4}-\d\d", part):
        return f"HuggingFaceFW/{family}", f"data/{part}/*.parquet"
    if family == "fineweb-2" and re.fullmatch(r"[a-z]{3}_[A-Z][a-z]{3}", part):
        return "HuggingFaceFW/fineweb-2", f"data/{part}/{split}/*.parquet"
    if preset in FINEMATH:
        return "HuggingFaceTB/finemath", f"finemath-{part}/train-*.parquet"
    if preset == "dclm":
        return "mlfoundations/dclm-baseline-1.0", "global-shard_*/local-shard_*/*.jsonl.zst"
    return None


def _base(original: str, mirror: str | None) -> str:
    """A mirror without a path replaces the host; one with a path, the whole base."""
    if mirror is None:
        return original
    keeps_path = not urlsplit(mirror).path.strip("/")
    return mirror.rstrip("/") + (urlsplit(original).path if keeps_path else "")


def _checksums(base: str, domain: str, names: list[str]) -> dict[str, str]:
    """A listed path may have more or fewer leading folders than a name, but must fit just one."""
    try:
        lines = read_lines(f"{base}/sha256/{domain}_SHA256SUMS.txt")
    except web.Refused as refusal:
        if refusal.status not in (403, 404, 410):  # A bucket answers 403 for a file that it lacks.
            raise
        return {}
    listed: dict[str, list[tuple[str, str]]] = {}
    for line in lines:
        if match := re.fullmatch(r"([0-9a-fA-F]{64})\s+\*?(.+)", line):
            path = "/" + match[2].removeprefix("./").lstrip("/")
            listed.setdefault(path.rpartition("/")[2], []).append((path, match[1].lower()))
    found = {}
    endings = Counter(
        f"/{name.split('/', depth)[-1]}" for name in names for depth in range(name.count("/") + 1)
    )
    for name in names:
        fits = {
            checksum
            for path, checksum in listed.get(name.rpartition("/")[2], [])
            if path.endswith(f"/{name}") or (f"/{name}".endswith(path) and endings[path] == 1)
        }
        if len(fits) == 1:
            found[name] = f"sha256:{fits.pop()}"
    return found


def _redpajama(domain: str, source: Source) -> RemoteSource:
    base = _base(REDPAJAMA, source.mirror)

    def list_files() -> Listing:
        paths = (re.search(r"/v1\.0\.0/(.+)", url) for url in read_lines(f"{base}/urls.txt"))
        names = sorted({path[1] for path in paths if path and path[1].startswith(f"{domain}/")})
        if not names:
            raise UsageError(
                f"{web.redact(base)}/urls.txt lists no {domain} file. Check the mirror."
            )
        sums = _checksums(base, domain, names)
        unsummed = len(names) - len(sums)
        notices = [f"{unsummed} files have no published checksum, so only sizes are verified"]
        files = [Remote(name, checksum=sums.get(name)) for name in names]
        return Listing(files, "v1.0.0", notices if unsummed else [])

    return RemoteSource(
        f"redpajama/{domain}", "redpajama", list_files, lambda _, file: f"{base}/{quote(file.name)}"
    )


def _broken_documents(base: str) -> set[str]:
    """Without this list, each of those files still fails by itself, and names `skip`."""
    hub = f"{web.hub_endpoint()}/datasets/togethercomputer/RedPajama-Data-V2/resolve/main"
    with web.new_session() as session, suppress(TokenmillError):
        url = f"{hub if base == REDPAJAMA_V2 else base}/urls/missing-documents.txt"
        return set(re.findall(r"documents/\S+", web.send(session, "GET", url).text))
    return set()


def _redpajama_v2(language: str, snapshot: str, tail: str | None, source: Source) -> RemoteSource:
    base = _base(REDPAJAMA_V2, source.mirror)
    listing = f"{language}-{snapshot}-{'tail' if tail else 'head_middle'}"

    def list_files() -> Listing:
        keys = read_lines(url := f"{base}/listings/{listing}.txt")
        if not keys or not all(key.startswith(f"{snapshot}/") for key in keys):
            raise UsageError(f"{web.redact(url)} is no list of this snapshot. Check the mirror.")
        names, broken = [f"documents/{key}.json.gz" for key in keys], _broken_documents(base)
        left_out = [name for name in names if name in broken]
        notice = f"left out, as their publisher lists them as broken: {name_some(left_out)}"
        files = [Remote(name) for name in names if name not in broken]
        return Listing(files, "v1.0.0", [notice] if left_out else [])

    return RemoteSource(
        f"redpajama-v2/{listing}",
        "redpajama-v2",
        list_files,
        lambda _, file: f"{base}/{quote(file.name)}",
        text_field="raw_content",
    )


def _demo(preset: str) -> RemoteSource:
    names = [f"{preset.partition('/')[2]}-{number}.jsonl.gz" for number in range(DEMO_FILES)]
    version = f"Python {platform.python_version()}"
    return RemoteSource(
        preset,
        "python",
        lambda: Listing([Remote(name, version=version) for name in names], version),
        lambda _, file: DEMO_SCHEME + file.name,
    )


def preset_origin(preset: str, source: Source) -> RemoteSource:
    family, _, part = preset.partition("/")
    if family == "c4" and (part in C4 or re.fullmatch(r"multilingual/[A-Za-z-]+", part)):
        return _c4(part, source)
    if found := _hub_files(preset, split := source.split or "train"):
        splits = ("train", "test") if family == "fineweb-2" else ("train",)
        if split not in splits:
            raise UsageError(
                f"the preset {preset} has no split {split!r}. {suggest(split, splits)}"
            )
        return hub_origin(found[0], source.revision, source.mirror, [found[1]])
    if family == "fineweb-2":
        raise UsageError(
            f"there is no preset {preset!r}. Name a language by its three-letter code and its "
            "script, as in fineweb-2/deu_Latn. English is in `fineweb`."
        )
    if (source.split or source.revision) and family not in (*FINEWEBS, "finemath", "dclm"):
        raise UsageError(f"the preset {preset} has no splits or revisions. Remove that key.")
    if family == "redpajama" and part in ("book", "books"):
        raise UsageError(
            "RedPajama's books were withdrawn over copyright and cannot be downloaded. Remove this "
            "source, or point `files` at books that you may use, such as Project Gutenberg's."
        )
    if family == "redpajama" and CEPE_NAMES.get(part, part) in DOMAINS:
        return _redpajama(CEPE_NAMES.get(part, part), source)
    if match := re.fullmatch(r"redpajama-v2/(en|de|fr|es|it)/(\d{4}-\d\d)(/tail)?", preset):
        return _redpajama_v2(match[1], match[2], match[3], source)
    if preset in DEMO:
        return _demo(preset)
    raise UsageError(f"there is no preset {preset!r}. {suggest(preset, NAMES)}")

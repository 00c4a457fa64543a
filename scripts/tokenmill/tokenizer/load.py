"""Find a tokenizer from a file, a folder or a hub id, and tell by its content which form it has."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tokenmill.base.errors import UsageError
from tokenmill.base.files import symlink
from tokenmill.base.web import share_certificates
from tokenmill.tokenizer.folder import apply_settings
from tokenmill.tokenizer.rank_files import from_rank_file, from_tekken, is_rank_file
from tokenmill.tokenizer.vocabulary import FORMS, MALFORMED, SETTINGS, DamagedTokenizer, Vocabulary

# In a folder, the first of these that is there is the tokenizer.
MAIN_FILES = (
    "tokenizer.json",
    "*.model",
    "*vocab.json",
    "*vocab.txt",
    "tekken*.json",
    "*.tiktoken",
)
TEMPLATE = "chat_template.jinja"
USUAL_FILES = ("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "tekken.json")
HUB_FILES = [
    *("tokenizer.json", "*.model", "vocab.json", "merges.txt", "vocab.txt", "tekken.json"),
    *("*.tiktoken", "added_tokens.json", "config.json", *SETTINGS),
]


def _read(path: Path, merges: Path | None, pattern: str | None) -> Vocabulary:
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the tokenizer. Run `git lfs pull`.")
    data = data.removeprefix(b"\xef\xbb\xbf")
    if is_rank_file(data):
        return from_rank_file(path, data, pattern)
    if pattern:
        raise UsageError(f"`pattern` is for tiktoken's rank files, and {path} is none. Remove it.")
    # A SentencePiece model is a protobuf message that starts with a piece and its score.
    if data[:1] == b"\n" and b"\x15" in data[:64]:
        return Vocabulary(path, {"tokenizer.model": data})
    if not data.lstrip().startswith(b"{"):
        files = {"vocab.txt": data}
    elif re.search(rb'"token_bytes"\s*:\s*"', data[: 1 << 20]):
        return from_tekken(path, data)
    elif re.search(rb'"model"\s*:\s*\{', data):
        files = {"tokenizer.json": data}
    else:
        stem = re.sub(r"(vocab)?\.json$", "", path.name)
        beside = (merges, path.with_name(f"{stem}merges.txt"), path.with_name("merges.txt"))
        merges = next((file for file in beside if file and file.exists()), None)
        if merges is None:
            raise UsageError(f"{path} has no merges.txt beside it. Give {FORMS}.")
        files = {"vocab.json": data, "merges.txt": merges.read_bytes()}
    beside_it = [path.with_name(name) for name in SETTINGS]
    return Vocabulary(path, files | {f.name: f.read_bytes() for f in beside_it if f.exists()})


def _main_file(folder: Path, typed: object) -> Path:
    def usual_first(file: Path) -> tuple[bool, str]:
        return file.name not in USUAL_FILES, file.name

    found = [file for name in MAIN_FILES for file in sorted(folder.glob(name), key=usual_first)]
    if not found:
        raise UsageError(f"{typed} holds no tokenizer. It needs {FORMS}.")
    return found[0]


def load_stored(path: Path) -> Vocabulary:
    """A copy that tokenmill has stored, in which any settings are applied already."""
    return _read(_main_file(path, path) if path.is_dir() else path, None, None)


def load_vocabulary(
    source: str | Path, merges: Path | None = None, pattern: str | None = None
) -> Vocabulary:
    """A folder or hub id is read as transformers reads it. A file is taken as it is."""
    path = Path(source).expanduser()
    if not path.exists():
        path = fetch_from_hub(str(source))
    main = _main_file(path, source) if path.is_dir() else path
    try:
        plain = _read(main, merges, pattern)
        return apply_settings(plain) if path.is_dir() else _with_unread_settings(plain)
    except MALFORMED:
        raise DamagedTokenizer(main) from None


def _with_unread_settings(plain: Vocabulary) -> Vocabulary:
    # The files beside it may be another tokenizer's, or one that must be refused.
    with suppress(UsageError, *MALFORMED):
        whole = apply_settings(plain)
        unread = [f"{', '.join(whole.changed_by)} changes its ids"] if whole.changed_by else []
        eos = whole.stated.get("eos")
        if eos and not unread and eos != (own := plain.usual_name("eos", plain.ids())):
            unread = [f"its settings name {eos!r} as EOS in place of {own!r}"]
        alone, remedy = f"{plain.path} is read alone, but in its folder", "name the folder"
        notices = [f"{alone} {text}. To apply that, {remedy}" for text in unread]
        return replace(plain, notices=notices)
    return plain


def template_beside(source: str, vocabulary: Vocabulary) -> str | None:
    """transformers now saves a chat template in a file of its own. Only chats need to fetch it."""
    path = vocabulary.path.with_name(TEMPLATE)
    is_local = Path(source).expanduser().exists()
    if not (path.exists() or is_local or "chat_template" in vocabulary.settings):
        from huggingface_hub import hf_hub_download

        share_certificates()
        with suppress(Exception):  # The caller says that there is none.
            hf_hub_download(source.partition("@")[0], TEMPLATE, revision=path.parent.name)
    return path.read_text("utf-8-sig") if path.exists() else None


def is_hub_id(source: str) -> bool:
    shaped = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?", source)
    return bool(shaped) and not re.search(r"\.(model|json|txt|tiktoken)(\.v\d+)?$", source)


def fetch_from_hub(source: str, commit: str | None = None) -> Path:
    """The snapshot, named by its commit. It is fetched once, so it never changes under a run."""
    if not is_hub_id(source):
        raise UsageError(f"the tokenizer {source} does not exist. Give a file, folder or hub id.")
    share_certificates()
    from huggingface_hub import constants, snapshot_download

    # The hub's cache cannot tell a file that is absent from one that was never asked for. So a link
    # marks a snapshot as whole. The first release's link marks one that lacks some settings.
    older = Path(constants.HF_ASSETS_CACHE, "tokenmill", source.replace("/", "--"))
    fetched = older.parent / "with-settings" / older.name
    repo, _, revision = source.partition("@")
    known = next((link.resolve().name for link in (fetched, older) if link.is_dir()), None)
    if commit not in (None, known, revision):
        return fetch_from_hub(f"{repo}@{commit}")
    if fetched.is_dir():
        return fetched.resolve()
    revision = older.resolve().name if older.is_dir() else revision
    try:
        folder = str(snapshot_download(repo, revision=revision or None, allow_patterns=HUB_FILES))
    except Exception as error:  # The client raises many kinds, and they may quote signed URLs.
        raise UsageError(
            f"the tokenizer {source} is not a path here, and the hub did not give it "
            f"({type(error).__name__}). Check the name, the network and HF_TOKEN."
        ) from None
    with suppress(OSError):
        symlink(Path(folder).absolute(), fetched)
    return Path(folder)

"""Make this node's verified copy of a bundle, with caches named for the path it really has."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tokenmill.base.errors import UsageError, describe_os_error, notice, require
from tokenmill.base.files import (
    DRAFT,
    HOST,
    Record,
    checksum,
    digest,
    drafted,
    find_record,
    is_same,
    link,
    remove,
    stamp,
    symlink,
    write_bytes,
    write_json,
)
from tokenmill.base.locks import exclusive
from tokenmill.bundle.manifest import File, Manifest, Prepared, fill, read_manifest, to_words
from tokenmill.bundle.order import find_order
from tokenmill.bundle.users import folders_in_use, hold_data, record_use
from tokenmill.publish.scratch import claim_root, expand, own_folder, own_subfolder
from tokenmill.publish.store import STAGED, Store, damaged, require_source, unlinked
from tokenmill.publish.window import Window, size_of
from tokenmill.trainers.interface import backend_of

AnyPath = str | os.PathLike[str]
# A staged file is a file of the node's store, a cache's description, or a link to this path.
Content = File | bytes | Path
NO_TRAINER = "none"


class Latest(Record, kw_only=True):
    """The folders of a run's newest staged bundle, which `gc` keeps."""

    bundle: str
    folders: list[str]


@dataclass(frozen=True)
class Staged:
    flags: list[str]  # The trainer's data flags.
    data: Path  # The folder that holds the data and the tokenizer, as this process sees it.


class Stager:
    def __init__(
        self,
        bundle: Path,
        manifest: Manifest,
        root: Path,
        seen_as: str | None,
        shared: bool | None,
        verify: bool,
        max_size: int | None,
        from_sample: int | None,
    ) -> None:
        self.max_size, self.from_sample = max_size or manifest.max_size or math.inf, from_sample
        self.bundle, self.manifest, self.root, self.verify = bundle, manifest, root, verify
        self.shared = self.manifest.data_mode == "shared" if shared is None else shared
        self.seen_root = Path(seen_as, root.name) if seen_as else root
        self.store = Store(root)
        # Megatron's cache key ignores content, so the path carries a digest of the data.
        name = f"data-{self.manifest.data_digest}"
        self.data = bundle / "data" if self.shared else root / name
        self.seen_data = str(self.data if self.shared else self.seen_root / name)
        self.folders: list[str] = []
        self.local: set[str] = set()  # The data files that the node holds. The others are links.

    def stage(self, trainer: str | None) -> Staged:
        prepared = self.pick(trainer)
        self.stage_data([prepared] if prepared else [])
        return Staged([] if self.is_plain(trainer) else self.stage_caches(prepared), self.data)

    def is_plain(self, names: str | None) -> bool:
        """Whether the user asks for the data alone, with no trainer's flags or caches."""
        return names == NO_TRAINER and names not in self.manifest.trainers

    def pick(self, names: str | None) -> Prepared | None:
        """`names` may list several trainers, with commas, for a run that reads all their data."""
        if self.is_plain(names):
            return None
        if names is None or "," not in names:
            return self.manifest.pick(names)
        listed = [name.strip() for name in names.split(",")]
        several = [one for name in listed if (one := self.manifest.pick(name))]
        require(
            len(set(listed)) == len(listed) and len({one.trainer.kind for one in several}) == 1,
            f"--for {names} repeats a trainer or mixes kinds. Name different ones of one kind.",
        )
        return backend_of(several[0].trainer.kind).combine(several)

    def _free_store(self, wanted: list[File]) -> None:
        checksums = {file.checksum for file in wanted}
        folders = (path for path in self.root.iterdir() if STAGED.fullmatch(path.name))
        for path in list(unlinked(self.root, folders)):
            if path.stem not in checksums:
                remove(path)

    def _make_room(self, window: Window, arrays: list[File]) -> list[File]:
        """Free what the run has staged outside the window, and return the files to hold."""
        in_use, before = folders_in_use(self.root)[0], find_record(self._latest(), Latest)
        for name in before.folders if before and before.bundle != self.manifest.digest else ():
            if name not in (*in_use, self.data.name) and STAGED.fullmatch(name):
                remove(self.root / name)
        self._free_store(chosen := [*self.manifest.data, *arrays])
        staged = {
            f.path for f in self.manifest.data if is_same(self.data / f.path, self.store.path(f))
        }
        # The second round finds any file whose space did not come back, as another copy has it too.
        for _ in range(2):
            room = min(self.max_size, self.store.room_for([*chosen, *arrays])) - size_of(arrays)
            chosen = window.choose(room, staged if self.data.name in in_use else ())
            for path in staged - {file.path for file in chosen}:
                symlink(self.bundle / "data" / path, self.data / path)
            self._free_store([*chosen, *arrays])
        return chosen

    def _choose(self, arrays: list[File], resumed: int, skips: bool) -> Window:
        files, order = self.manifest.data, find_order(self.bundle / "data")
        window = Window(files, order, resumed if self.from_sample is None else self.from_sample)
        require(
            self.from_sample is None or not order or self.from_sample < order.samples,
            f"--from-sample {self.from_sample} is past the order's end. Samples count from 0.",
        )
        if size_of(every := [*files, *arrays]) > min(self.max_size, self.store.room_for(every)):
            self.local = {file.path for file in self._make_room(window, arrays)}
        else:
            behind = window.behind if skips or self.from_sample else []
            skipped = {file.path for file in behind if not self.store.path(file).exists()}
            self.local = {file.path for file in files} - skipped
        return window

    def _content(self, file: File) -> Content:
        return file if file.path in self.local else self.bundle / "data" / file.path

    def stage_data(
        self, all_prepared: list[Prepared], resumed: int = 0, skips: bool = True
    ) -> None:
        """Also fetches the arrays of `all_prepared`.

        With `skips`, the first `resumed` samples are not copied even if there is room for them.
        """
        caches = (cache for prepared in all_prepared for cache in prepared.caches)
        arrays = {self.bundle / file.path: file for c in caches for file in c.arrays.values()}
        window = None if self.shared else self._choose(list(arrays.values()), resumed, skips)
        copied = {}
        for file in self.manifest.data:
            path = self.bundle / "data" / file.path
            if file.path in self.local:
                copied[path] = file
            else:
                require_source(path, file)
                if self.verify and checksum(path) != file.checksum:
                    raise damaged(path)
        self.store.fetch(copied | arrays, self.verify)
        if window:
            self._lay_out(self.data, {file.path: self._content(file) for file in window.files})
            if len(self.local) < len(window.files):
                held = window.describe(self.local)
                notice(f"{HOST} holds {held}. The rest links to {self.bundle}")

    def stage_caches(self, prepared: Prepared | None) -> list[str]:
        """Returns the trainer's data flags."""
        if prepared is None:
            return to_words(self._filled(self.manifest.default_flags, ""))
        name = f"cache-{digest(prepared, self.manifest.data_digest, self.seen_data)}"
        seen = str(self.seen_root / name)
        contents: dict[str, Content] = {}
        by_path = {file.path: file for file in self.manifest.data}
        for stem, prefix in prepared.beside.items():
            for end in ".bin", ".idx":
                contents[stem + end] = self._content(by_path[prefix + end])
        backend = backend_of(prepared.trainer.kind)
        contents |= backend.cache_files(prepared, self.seen_data, seen)
        if contents:
            self._lay_out(self.root / name, contents)
        flags = self._filled(prepared.data_flags | prepared.tokenizer_flags, seen)
        return backend.words(prepared, flags)

    def _filled(self, flags: dict[str, list[str]], cache: str) -> dict[str, list[str]]:
        return {name: [fill(word, self.seen_data, cache) for word in flags[name]] for name in flags}

    def _lay_out(self, folder: Path, contents: dict[str, Content]) -> None:
        """A new folder appears whole. An old one is mended file by file, each by a rename."""
        self.folders.append(folder.name)
        if os.path.lexists(folder):
            self._fill(own_folder(folder), contents)
        else:
            with drafted(folder) as draft:
                self._fill(own_folder(draft), contents)

    def _fill(self, folder: Path, contents: dict[str, Content]) -> None:
        for name, content in contents.items():
            path = folder / name
            own_subfolder(folder, path.parent)
            if isinstance(content, Path):
                if not path.is_symlink() or path.readlink() != content:
                    symlink(content, path)
                continue
            if isinstance(content, File) and path.is_symlink():
                # Where hard links are refused, a sound file is a relative link into the store.
                in_store = os.path.relpath(self.store.path(content), path.parent)
                if os.readlink(path) == in_store:
                    continue
            if path.is_symlink() or path.is_dir():
                remove(path)
            if isinstance(content, bytes):
                if not path.exists() or path.read_bytes() != content:
                    write_bytes(path, content)
            elif self.verify or stamp(path) != stamp(self.store.path(content)):
                link(self.store.path(content), path, or_symlink=True)

    def hold(self) -> None:
        """Have `gc` spare what was staged, for as long as this process lives."""
        try:
            record_use(own_folder(self.root / "users").parent, self.folders)
        except OSError as error:  # A full disk must not stop a trainer whose copy is sound.
            notice(f"`gc` will not see that this copy is in use: {describe_os_error(error)}")
        if len(self.local) < len(self.manifest.data):
            hold_data(self.bundle / "data")

    def _latest(self) -> Path:
        return own_folder(self.root / "latest") / f"{digest(self.manifest.name)}.json"

    def remember(self) -> None:
        before = find_record(path := self._latest(), Latest)
        earlier = before.folders if before and before.bundle == self.manifest.digest else []
        folders = sorted({*self.folders, *earlier})
        if (latest := Latest(bundle=self.manifest.digest, folders=folders)) != before:
            write_json(path, latest)


def scratch_lock(root: Path) -> Path:
    return root / ".lock"


def _sweep_drafts(root: Path) -> None:
    """Under the lock, any draft is a killed process's. Partial copies are kept, to be resumed."""
    for parent, folders, names in os.walk(root):
        for name in filter(DRAFT.fullmatch, [*folders, *names]):
            remove(Path(parent, name))


@contextmanager
def staging(
    bundle: AnyPath,
    scratch: AnyPath,
    seen_as: str | None = None,
    shared: bool | None = None,
    verify: bool = False,
    max_size: int | None = None,
    from_sample: int | None = None,
) -> Iterator[Stager]:
    """One process at a time works in a scratch folder. The others wait, then find the work done."""
    if seen_as is not None and not os.path.isabs(seen_as):
        raise UsageError(f"--as {seen_as!r} is not absolute. Give the container's whole path.")
    source = Path(bundle).resolve()  # A new run may point the link elsewhere meanwhile.
    manifest = read_manifest(source)
    root = claim_root(expand(os.fspath(scratch)))
    with exclusive(scratch_lock(root), "another process that is staging here"):
        _sweep_drafts(root)
        stager = Stager(source, manifest, root, seen_as, shared, verify, max_size, from_sample)
        yield stager
        stager.remember()

"""Verify a bundle or a staged copy: every recorded checksum, and every prefix."""

import re
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from xxhash import xxh3_64_intdigest

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import checksum
from tokenmill.bundle.manifest import MANIFEST, File, data_digest, read_manifest
from tokenmill.bundle.order import Order
from tokenmill.bundle.origins import ROW_HASHES, files_in_catalog
from tokenmill.bundle.stored_rows import OpenSegment, StoredRows
from tokenmill.bundle.training_set import TrainingSet
from tokenmill.check.prefixes import CheckedPrefix, verify_prefix
from tokenmill.check.reading import CheckTokenizer, own_tokenizer
from tokenmill.check.verify import MOST_IDS
from tokenmill.formats.shard import BLOCK_TOKENS
from tokenmill.formats.tables import Table
from tokenmill.tokenizer.vocabulary import MALFORMED

STAGED_NAME = re.compile(r"data-([0-9a-f]{16})")


@dataclass
class Findings:
    """What was found in a bundle, or in all the prefixes that are in none."""

    tokenizer: CheckTokenizer | None
    prefixes: list[CheckedPrefix] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def scan(self, prefixes: list[Path], pool: Executor) -> None:
        tokenizer = self.tokenizer
        size, eos = (tokenizer.size, tokenizer.eos) if tokenizer else (MOST_IDS, None)
        self.prefixes = list(pool.map(lambda prefix: verify_prefix(prefix, size, eos), prefixes))
        self.problems += [prefix.problem for prefix in self.prefixes if prefix.problem]


def _origin_files(bundle: Path, order: Order) -> list[File]:
    catalogs = {file for segment in order.segments for file in segment.catalogs.values()}
    files = [*order.held_out, *catalogs, *(s.pieces for s in order.segments if s.pieces)]
    for catalog in catalogs:
        with suppress(TokenmillError):  # The catalog is listed, so it is reported with the rest.
            files += files_in_catalog(bundle, catalog)
    return files


def _recorded(bundle: Path, data: Path, order: Order | None) -> dict[Path, str]:
    manifest = read_manifest(bundle)
    caches = (cache for trainer in manifest.trainers.values() for cache in trainer.caches)
    others = [file for cache in caches for file in cache.arrays.values()]
    others += _origin_files(bundle, order) if order else []
    recorded = {data / file.path: file.checksum for file in manifest.data}
    return recorded | {bundle / file.path: file.checksum for file in others}


def _has_row_hashes(path: Path, opened: OpenSegment) -> bool:
    """Whether the file has the hashes of this segment's rows. No checksum covers it."""
    rows, step = opened.indexed.documents, max(1, BLOCK_TOKENS // opened.width)
    try:
        table = Table(path)
        for at in range(0, rows, step):
            hashes = list(map(xxh3_64_intdigest, opened.read(at, min(step, rows - at))))
            if table.read(at, at + len(hashes)).tolist() != hashes:
                return False
    except (TokenmillError, ValueError):
        return False
    return True


def _read_contents(found: Findings, data: Path, pool: Executor) -> Order | None:
    order = (stored := TrainingSet.open(data)).order
    if found.tokenizer is None and (data / "tokenizer").is_dir():
        try:
            found.tokenizer = own_tokenizer(data / "tokenizer")
        except (TokenmillError, *MALFORMED):
            found.problems.append(f"{data / 'tokenizer'} cannot be read. Copy or prepare it again.")
        if found.tokenizer and order and order.eos is not None:
            found.tokenizer = replace(found.tokenizer, eos=order.eos)
    names = (part.prefix for parts in stored.splits.values() for part in parts)
    found.scan([data / name for name in dict.fromkeys(names)], pool)
    if order and not found.problems:
        StoredRows(data, order)  # It refuses segments that lack the order's rows.
        found.facts.append(f"its order has {order.samples:,} samples")
    return order


def verify_bundle(path: Path, tokenizer: CheckTokenizer | None, pool: Executor) -> Findings:
    """`path` is a bundle, its data folder, or a staged copy of that folder."""
    found, order = Findings(tokenizer), None
    bundle, data = path, path / "data"
    if not (path / MANIFEST).is_file():
        real = path.resolve()
        bundle, data = (real.parent if real.name == "data" else path), path
    try:
        order = _read_contents(found, data, pool)
    except TokenmillError as error:
        found.problems.append(str(error))
    except FileNotFoundError as error:
        found.problems.append(f"{error.filename} is missing. Copy or prepare the bundle again.")
    # The scan has hashed each .bin, so the bulk of the data is read only once.
    known = {Path(f"{prefix.path}.bin"): prefix.checksum for prefix in found.prefixes}

    def actual(file: Path) -> str:
        return known.get(file) or (checksum(file) if file.is_file() else "")

    segments = order.segments if order else []
    recorded = {data / f"{s.prefix}.bin": s.checksum for s in segments if s.checksum}
    if (bundle / MANIFEST).is_file():
        try:
            recorded |= _recorded(bundle, data, order)
        except TokenmillError as error:
            found.problems.append(str(error))
        verified = f"all {len(recorded):,} files have their checksums"
    elif staged := STAGED_NAME.fullmatch(data.resolve().name):
        # A staged copy has no manifest, but its name is a digest of all its files' checksums.
        paths = [file for file in data.rglob("[!.]*") if not file.is_dir()]
        known |= dict(zip(paths, list(pool.map(actual, paths)), strict=True))
        files = [File(str(file.relative_to(data)), 0, known[file]) for file in paths]
        if data_digest(files) != staged[1]:
            found.problems.append(
                f"{data}: a file was altered, removed or added since it was staged. Run "
                "`tokenmill stage --verify`, and remove any file of your own."
            )
        verified = f"its {len(files):,} files have the digest that its name gives"
    else:
        verified = f"it has no {MANIFEST}, so only {len(recorded):,} checksums are known"
    for file, value in zip(recorded, pool.map(actual, recorded), strict=True):
        if value != recorded[file]:
            cause = "differs from its recorded checksum" if value else "is missing"
            found.problems.append(f"{file} {cause}. Copy, stage or prepare the bundle again.")
    for segment in () if found.problems else segments:
        file = bundle / f"origins/{segment.checksum}{ROW_HASHES}"
        if file.exists() and not _has_row_hashes(file, OpenSegment(data, segment)):
            found.problems.append(
                f"{file} differs from its segment. Delete it: it only saves time."
            )
    found.facts = [] if found.problems else [f"{path}: {', and '.join([verified, *found.facts])}"]
    return found

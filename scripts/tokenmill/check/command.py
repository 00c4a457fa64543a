"""`tokenmill check`: find the shards, prefixes and bundles under some paths, and report on them."""

import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tokenmill.base.errors import TokenmillError, UsageError, notice, say
from tokenmill.base.table import table
from tokenmill.bundle.manifest import CONTENTS, MANIFEST
from tokenmill.check.bundles import Findings, verify_bundle
from tokenmill.check.prefixes import CheckedPrefix, sample_ids
from tokenmill.check.reading import CheckTokenizer
from tokenmill.check.verify import MOST_IDS, verify_shard
from tokenmill.formats.receipt import receipt_path, shards_with_receipts
from tokenmill.steps.records import CheckedShard

# Megatron's caches and an order's tables lie beside prefixes, and are not shards.
INDEX_ARRAY = re.compile(r".*_indexmap_.*|[0-9a-f]{32}.*_(index|idx)\.npy|.*\.(rows|pieces)\.npy")
SAMPLES = 3


@dataclass
class Targets:
    shards: list[Path] = field(default_factory=list)
    prefixes: list[Path] = field(default_factory=list)
    bundles: list[Path] = field(default_factory=list)


def _is_bundle(folder: Path) -> bool:
    # Other tools use these names too, so one of them alone does not make a bundle.
    if (folder / MANIFEST).is_file() and (folder / "data").is_dir():
        return b'"data_digest"' in (folder / MANIFEST).read_bytes() or _is_bundle(folder / "data")
    return (folder / CONTENTS).is_file() and b'"splits"' in (folder / CONTENTS).read_bytes()


def _search(top: Path) -> Targets:
    """A run's own files are left out. Its bundle is checked if the folder has nothing else."""
    found, runs = Targets(), []
    for name, folders, files in os.walk(top):
        folder = Path(name)
        if "plan.json" in files and "steps" in folders:
            runs.append(folder)
        elif _is_bundle(folder):
            found.bundles.append(folder)
        else:
            folders.sort()
            for file in (folder / file for file in sorted(files) if not file.startswith(".")):
                if file.suffix == ".idx":
                    found.prefixes.append(file.with_suffix(""))
                elif file.suffix == ".npy" and not INDEX_ARRAY.fullmatch(file.name):
                    found.shards.append(file)
                elif file.name.endswith("_document.bin") and not file.with_suffix(".idx").exists():
                    # Megatron writes the .idx last, so this is what a killed job leaves.
                    found.prefixes.append(file.with_suffix(""))
            continue
        folders.clear()
    # A shard that was deleted has left its receipt.
    receipted = (path for path in shards_with_receipts(top) if set(runs).isdisjoint(path.parents))
    found.shards = sorted({*found.shards, *receipted})
    if found == Targets():
        found.bundles = [run / "bundle" for run in runs if (run / "bundle").is_dir()]
    return found


def find_targets(paths: list[Path]) -> Targets:
    targets = Targets()
    for path in paths:
        if any(os.path.isfile(f"{path}{end}") for end in (".bin", ".idx")) and not path.is_file():
            targets.prefixes.append(path)
            if not path.is_dir():
                continue
        if path.is_dir():
            if (found := _search(path)) == Targets() and path not in targets.prefixes:
                raise UsageError(f"{path} holds no .npy file, prefix or bundle. Check the path.")
            targets.shards += found.shards
            targets.prefixes += found.prefixes
            targets.bundles += found.bundles
        elif path.suffix in (".bin", ".idx"):
            targets.prefixes.append(path.with_suffix(""))
        elif path.suffix == ".npy" or path.exists() or receipt_path(path).exists():
            targets.shards.append(path)
        else:
            raise UsageError(f"{path} is not a file, a folder or a prefix. Check the path.")
    # A shell's `data/*` names each prefix twice.
    targets.prefixes = list(dict.fromkeys(targets.prefixes))
    return targets


def _show_shards(shards: list[CheckedShard], chunk_size: int) -> None:
    rows = [(s.path, s.documents, s.tokens, s.chunks) for s in shards if not s.problem]
    total = ("total", *(sum(column) for column in list(zip(*rows, strict=True))[1:]))
    if rows:
        print(table([("shard", "documents", "tokens", f"chunks of {chunk_size}"), *rows, total]))


def _share(part: int, whole: int) -> str:
    """A percentage, rounded down so that 100% means all."""
    return f"{1000 * part // whole / 10:.1f}%" if whole else "-"


def _row(name: object, prefixes: list[CheckedPrefix], eos: int | None) -> list[object]:
    ids = [id for prefix in prefixes for id in (prefix.lowest, prefix.highest) if id is not None]
    documents = sum(prefix.documents for prefix in prefixes)
    ending = sum(prefix.last_ids[eos] for prefix in prefixes if eos is not None)
    span = f"{min(ids)}-{max(ids)}" if ids else "-"
    return [name, documents, sum(p.tokens for p in prefixes), span, _share(ending, documents)]


def _show_prefixes(found: Findings) -> None:
    # A prefix that was read to its end has true counts, even if its ids are out of range.
    if not (counted := [prefix for prefix in found.prefixes if prefix.checksum]):
        return
    tokenizer, last_ids = found.tokenizer, Counter[int]()
    for prefix in counted:
        last_ids.update(prefix.last_ids)
    commonest, count = last_ids.most_common(1)[0] if last_ids else (0, 0)
    eos = tokenizer.eos if tokenizer else None
    shown, title = (commonest, f"end in id {commonest}") if eos is None else (eos, "end in EOS")
    rows = [_row(prefix.path, [prefix], shown) for prefix in counted]
    heading = "prefix", "documents", "tokens", "ids", title
    print(table([heading, *rows, _row("total", counted, shown)]))
    if tokenizer is None:
        notice(
            "without --tokenizer, ids are not compared with a vocabulary, and the commonest last "
            "id stands in for EOS"
        )
        return
    documents = sum(prefix.documents for prefix in counted)
    if eos is not None and 2 * last_ids[eos] < documents:
        notice(
            f"most documents do not end in the tokenizer's EOS, {eos}. The commonest last id is "
            f"{commonest}, in {_share(count, documents)} of them"
        )
    sound = [prefix.path for prefix in counted if prefix.tokens and not prefix.problem]
    for number in range(SAMPLES if sound else 0):
        share = number / SAMPLES
        path = sound[int(share * len(sound))]
        say(f"sample of {path}: {tokenizer.decoder.decode(sample_ids(path, share))!r}")


def check_paths(paths: list[Path], chunk_size: int, tokenizer: CheckTokenizer | None) -> None:
    targets, size = find_targets(paths), tokenizer.size if tokenizer else MOST_IDS
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(min(8, cores or 1)) as pool:
        shards = list(pool.map(lambda p: verify_shard(p, chunk_size, False, size), targets.shards))
        (loose := Findings(tokenizer)).scan(targets.prefixes, pool)
        bundles = [verify_bundle(path, tokenizer, pool) for path in targets.bundles]
    for found in loose, *bundles:
        _show_prefixes(found)
        for fact in found.facts:
            say(fact)
    # Scripts read the shards' total from the last line.
    _show_shards(shards, chunk_size)
    lines: list[str] = []
    if problems := [shard.problem for shard in shards if shard.problem]:
        heading = f"{len(problems)} of {len(shards)} shards are bad. Tokenize their inputs again."
        lines += [heading, *problems]
    if loose.problems:
        lines += [f"{len(loose.problems)} of {len(loose.prefixes)} prefixes are bad."]
        lines += loose.problems
    for path, found in zip(targets.bundles, bundles, strict=True):
        if found.problems:
            lines += [f"{path} is not sound.", *found.problems]
    if lines:
        raise TokenmillError("\n".join(lines))

"""Find the documents of a run that match a query, here or in SLURM jobs."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from tokenmill.base import slurm
from tokenmill.base.errors import TokenmillError, exit_on_error
from tokenmill.base.files import (
    Record,
    read_record,
    temporary_folder,
    to_json,
    write_bytes,
    write_json,
)
from tokenmill.base.progress import Advance, progress
from tokenmill.config.load import bundled
from tokenmill.corpus.documents import Corpus, StoredShard
from tokenmill.corpus.rounds import selected_fates
from tokenmill.curate.lists import Listed, normalized
from tokenmill.find.text import Block, TextSearch
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.shard import Shard
from tokenmill.plan.model import Plan
from tokenmill.tokenizer.load import load_stored

JOB_THREADS = 4


class Query(Record, kw_only=True, dict=True):
    tokenizer: str
    texts: list[str] = []
    words: int = 0
    field: str | None = None
    value: str = ""

    @cached_property
    def by_text(self) -> TextSearch:
        return TextSearch(load_stored(Path(self.tokenizer)), self.texts, self.words)

    @cached_property
    def by_field(self) -> Listed:
        assert self.field is not None
        return Listed(self.field, [normalized(self.field, self.value.strip())])


class Matches(Record, kw_only=True):
    pairs: list[tuple[int, int]]  # A document's place, and the number of a text that it has.


def _blocks(shards: list[StoredShard], advance: Advance) -> Iterator[Block]:
    for shard in shards:
        if (opened := Shard(shard.path)).documents != len(shard.places):
            raise TokenmillError(f"{shard.path} changed after it was sampled. Run `prepare` first.")
        for first, lengths, tokens in opened.blocks():
            yield shard.places.start + first, lengths, tokens
            advance(4 * len(tokens))


def search(shards: list[StoredShard], query: Query) -> Matches:
    if query.field is None:
        with progress("searching", 4 * sum(shard.checked.tokens for shard in shards)) as advance:
            return Matches(pairs=list(query.by_text.search(_blocks(shards, advance))))
    pairs = []
    for shard in (shard for shard in shards if shard.places):
        if (entries := query.by_field.search(shard.column_paths)) is not None:
            pairs += [(shard.places[number], 0) for number in np.flatnonzero(entries).tolist()]
    return Matches(pairs=pairs)


def blocked(corpus: Corpus) -> Matches:
    pairs = []
    with selected_fates(corpus.plan) as fates:
        for places in (shard.places for shard in corpus.shards.values()):
            is_blocked = fates.read(places.start, len(places)) == CODE["blocked"]
            pairs += [(places[number], 0) for number in np.flatnonzero(is_blocked)]
    return Matches(pairs=pairs)


def _job_threads() -> int:
    """SLURM refuses a job that asks for more cores than its partition's nodes have."""
    cores = []
    with suppress(TokenmillError):  # If SLURM is down, sbatch will say so.
        if slurm.available():
            cores = [limits.cores for limits in slurm.partition_limits().values()]
    return min([JOB_THREADS, *cores])


def search_in_jobs(plan: Plan, query: Query, flags: list[str]) -> Matches:
    """A workflow of its own has a job for each of the check's batches."""
    with temporary_folder(plan.paths.run / "find") as folder:
        write_bytes(folder / "query.json", to_json(query), private=True)
        write_bytes(folder / "plan.json", to_json(plan), private=True)
        settings = {"folder": str(folder), "batches": list(plan.batches), "python": sys.executable}
        write_json(folder / "config.json", {**settings, "threads": _job_threads()})
        command = [sys.executable, "-m", "snakemake"]
        command += ["--snakefile", str(bundled("workflow/find.smk"))]
        command += ["--configfile", str(folder / "config.json")]
        command += ["--nolock", "--workflow-profile=none", *flags]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            raise TokenmillError("the search failed. Snakemake's messages above have the cause.")
        parts = (read_record(folder / f"{batch}.found.json", Matches) for batch in plan.batches)
        return Matches(pairs=[pair for part in parts for pair in part.pairs])


if __name__ == "__main__":
    with exit_on_error():
        folder, batch = Path(sys.argv[1]), sys.argv[2]
        corpus = Corpus(read_record(folder / "plan.json", Plan))
        own = [corpus.shards[name] for name in corpus.plan.batches[batch]]
        query = read_record(folder / "query.json", Query)
        write_json(folder / f"{batch}.found.json", search(own, query))

"""Where each file of a run is. Only this module knows the layout of the results folder."""

import re
from pathlib import Path

from msgspec import Struct, structs

from tokenmill.base.files import Stored
from tokenmill.config.model import Config


class Paths(Struct):
    name: str
    results: str
    logs: str

    @classmethod
    def of(cls, config: Config) -> "Paths":
        folders = {"results": "results", "logs": "logs"} | config.pathvars
        return cls(config.name, folders["results"], folders["logs"])

    @property
    def run(self) -> Path:
        return Path(self.results, self.name)

    @property
    def shards(self) -> Path:
        """Runs in one folder share shards. No run's name can start with an underscore."""
        return Path(self.results, "_shards")

    @property
    def tokenizers(self) -> Path:
        return Path(self.results, "_tokenizers")

    @property
    def head_lock(self) -> Path:
        return Path(self.results, ".lock")

    @property
    def last_plan(self) -> Path:
        return self.run / "plan.json"

    @property
    def sample(self) -> Path:
        return self.run / "sample"

    @property
    def fates(self) -> Path:
        return self.sample / "fates.npy"

    @property
    def near_duplicates(self) -> Path:
        return self.sample / "near_duplicates.npy"

    @property
    def inherited(self) -> Path:
        """With `continue_from`, each document's mark from the past text that it is a copy of."""
        return self.sample / "past" / "inherited.npy"

    @property
    def bundle(self) -> Path:
        return self.run / "bundle"

    @property
    def bundles(self) -> Path:
        return self.run / "bundles"

    @property
    def divergence(self) -> Path:
        return self.run / "divergence.json"

    @property
    def holdouts(self) -> Path:
        return self.run / "holdouts.json"

    @property
    def blocked(self) -> Path:
        """The hashes of blocked texts, each with that of the entry that blocks it."""
        return self.run / "blocked-v1.npy"

    @property
    def text(self) -> Path:
        return self.run / "text"

    @property
    def quantiles(self) -> Path:
        return self.run / "quantiles.json"

    @property
    def summary(self) -> Path:
        return self.run / "summary.json"

    @property
    def report(self) -> Path:
        return self.run / "report.html"

    @property
    def bad_records(self) -> Path:
        return self.run / "bad_records.tsv"

    @property
    def slurm_run(self) -> Path:
        """Holds the name of the last run's SLURM jobs, until that run has ended well."""
        return Path(self.results, ".slurm-run")

    @property
    def outcome(self) -> Path:
        """The text that the head prints last."""
        return self.run / "outcome.txt"

    def passed(self, kind: str) -> Path:
        """The folder of a pass's files, which is deleted once the next pass has read them."""
        return self.sample / "passes" / kind

    def bundle_of(self, recorded: str) -> Path:
        return self.bundles / Path(recorded).name

    def shard(self, shard: str) -> Path:
        return Path(f"{self.results}/_shards/{shard}.npy")

    def checked_shard(self, recorded: str) -> Path:
        """Where a shard of a record is now. The results may have moved since it was checked."""
        return self.shards.joinpath(*Path(recorded).parts[-3:])

    def shard_log(self, shard: str) -> Path:
        return Path(self.logs, "tokenize", f"{shard}.log")

    def marker(self, step: str) -> Path:
        return Path(f"{self.results}/{self.name}/steps/{step}.json")

    def spare_record(self, step: str) -> Path:
        """A second copy of the record, since Snakemake deletes an output before its job runs."""
        marker = self.marker(step)
        return marker.with_name(f".{marker.name}")

    def doubt(self, step: str) -> Path:
        """Exists when a later step has found that this one's record no longer holds."""
        return self.marker(step).with_suffix(".doubt")

    def log(self, step: str) -> Path:
        if step.startswith("tokenize/"):
            return self.shard_log(step.removeprefix("tokenize/"))
        return Path(self.logs, self.name, f"{step}.log")

    def progress(self, step: str) -> Path:
        """Exists while a long step is at work."""
        return self.log(step).with_suffix(".progress")

    def node_result(self, node: str) -> Path:
        return self.run / "nodes" / f"{node}.json"

    def as_recorded(self, file: Stored) -> Stored:
        """Records name files relative to the results folder, so that the folder can be moved."""
        return structs.replace(file, path=str(Path(file.path).relative_to(self.results)))

    def as_found(self, file: Stored, format: int) -> Stored:
        path = file.path
        if format == 1:  # These paths start with the results folder, as it was spelled then.
            start = re.search(rf"(?:^|/)({re.escape(self.name)}/(sample|index|bundles)/)", path)
            path = path[start.start(1) :] if start else path
        return Stored(str(Path(self.results, path)), file.size, file.mtime_ns, file.checksum)

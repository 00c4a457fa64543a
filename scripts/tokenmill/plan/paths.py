"""Where each file of a run is. Only this module knows the layout of the results folder."""

import re
from pathlib import Path

from msgspec import Struct, structs

from tokenmill.base.files import Stored
from tokenmill.config.model import Config


class _Place:
    """A fixed path under the run's folder. A `shared` one is under the results, for all runs."""

    def __init__(self, path: str, shared: bool = False) -> None:
        self.path, self.shared = path, shared

    def __get__(self, paths: "Paths", owner: type) -> Path:
        return Path(paths.results, "" if self.shared else paths.name, self.path)


class Paths(Struct):
    name: str
    results: str
    logs: str

    # No run's name can start with an underscore or a dot.
    shards = _Place("_shards", shared=True)
    tokenizers = _Place("_tokenizers", shared=True)
    head_lock = _Place(".lock", shared=True)
    # Holds the name of the last run's SLURM jobs, until that run has ended well.
    slurm_run = _Place(".slurm-run", shared=True)

    last_plan = _Place("plan.json")
    sample = _Place("sample")
    fates = _Place("sample/fates.npy")
    near_duplicates = _Place("sample/near_duplicates.npy")
    # A key for each shard that those matches were sought in.
    searched = _Place("sample/near/searched-v1.npy")
    # With `continue_from`, each document's mark from the past text that it is a copy of.
    inherited = _Place("sample/past/inherited.npy")
    bundle = _Place("bundle")
    bundles = _Place("bundles")
    divergence = _Place("divergence.json")
    holdouts = _Place("holdouts.json")
    # The hashes of blocked texts, each with that of the entry that blocks it.
    blocked = _Place("blocked-v1.npy")
    text = _Place("text")
    quantiles = _Place("quantiles.json")
    summary = _Place("summary.json")
    report = _Place("report.html")
    bad_records = _Place("bad_records.tsv")
    outcome = _Place("outcome.txt")  # The text that the head prints last.

    @classmethod
    def of(cls, config: Config) -> "Paths":
        folders = {"results": "results", "logs": "logs"} | config.pathvars
        return cls(config.name, folders["results"], folders["logs"])

    @property
    def run(self) -> Path:
        return Path(self.results, self.name)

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
        if step.startswith("tokenize/"):  # Runs share a shard's log, as they do the shard.
            return Path(self.logs, f"{step}.log")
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

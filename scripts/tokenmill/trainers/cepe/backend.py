"""CEPE as a trainer backend. It reads MDS folders of windows, and needs no cache."""

from pathlib import Path

from tokenmill.base.errors import require
from tokenmill.base.units import apportion
from tokenmill.bundle.manifest import DATA, Prepared, TrainerFlags
from tokenmill.bundle.training_set import Conversion, MixedSet
from tokenmill.trainers.argv import replace_flags
from tokenmill.trainers.interface import Configured, DataSettings, Demand, TrainerBackend
from tokenmill.trainers.settings import TrainerSettings

DATA_FLAGS = dict.fromkeys(
    ("--train_file", "--train_domains", "--validation_file", "--validation_domains"), 1
)
PASSAGE_BYTES_PER_TOKEN = 10  # A passage holds each token as text, and as a number in JSON.


class Cepe(TrainerBackend):
    def validate(self, settings: TrainerSettings, data: DataSettings) -> TrainerFlags:
        data.require_unit(settings.kind, "document")
        counts = settings.counts
        require(counts.train or counts.test, "it needs `counts`, such as {train: 1000, test: 10}.")
        for split in "test", "retrieval":
            require(
                not getattr(counts, split) or split in data.holdouts,
                f"counts.{split} needs documents of its own. Set `sample.holdout.{split}`.",
            )
        require(
            settings.mode == "concat" or not data.auto_budget,
            "`sample.tokens: auto` cannot foresee how many documents are long enough for "
            "`ab`. Omit it.",
        )
        require(not settings.args and not settings.version, "cepe takes no args or version.")
        return TrainerFlags(settings.kind)

    def demand(self, trainer: Configured) -> Demand:
        settings = trainer.settings

        def tokens_for(shares: dict[str, float]) -> list[int]:
            windows = apportion(settings.counts.train, shares).values()
            return [count * settings.decoder + settings.previous for count in windows]

        length, folder = settings.previous + settings.decoder, f"cepe-{trainer.name}"
        return Demand(tokens_for, length=length, conversion=folder, conversion_settings=settings)

    def extra_bytes(self, trainer: Configured, tokens: float, width: int) -> tuple[float, float]:
        settings, counts = trainer.settings, trainer.settings.counts
        windows = 4 * (counts.train + counts.test) * (settings.previous + settings.decoder)
        return windows + 2 * PASSAGE_BYTES_PER_TOKEN * counts.retrieval * settings.passage, 0

    def convert(self, trainer: Configured, data: MixedSet, folder: Path) -> Conversion:
        from tokenmill.trainers.cepe.windows import write_cepe

        return write_cepe(trainer.name, trainer.settings, data, folder)

    def prepare(
        self, trainer: Configured, data: MixedSet, conversion: Conversion | None
    ) -> Prepared:
        assert conversion is not None
        flags = {}
        for split, role in ("train", "train"), ("test", "validation"):
            if domains := conversion.ledger.get(split):
                flags[f"--{role}_file"] = [f"{DATA}/{conversion.folder}/{split}"]
                flags[f"--{role}_domains"] = [",".join(domains)]
        return Prepared(trainer.flags, flags)

    def combine(self, several: list[Prepared]) -> Prepared:
        """CEPE's loader splits folders at commas, and their lists of domains at semicolons."""
        flags = {}
        for name in DATA_FLAGS:
            if values := [value for one in several for value in one.data_flags.get(name, [])]:
                flags[name] = [("," if name.endswith("_file") else ";").join(values)]
        return Prepared(several[0].trainer, flags)

    def words(self, prepared: Prepared, flags: dict[str, list[str]]) -> list[str]:
        for name in flags.keys() & {"--train_file", "--validation_file"}:
            require(
                flags[name][0].count(",") == prepared.data_flags[name][0].count(","),
                f"CEPE would split {flags[name][0]} at a comma. Stage in a folder without one.",
            )
        return super().words(prepared, flags)

    def command(self, argv: list[str], flags: list[str]) -> list[str]:
        return replace_flags(argv, DATA_FLAGS, DATA_FLAGS, flags)


BACKEND = Cepe()

"""Tell which steps must be done again, and why. This only looks: it changes nothing.

A step is current if its record was made with today's settings, from the results that the steps
before it hold now, and its files are as it left them. Times are only ever compared for equality,
so no clock can make an old step look new. Dry runs, real runs and `status` all ask here.
"""

from collections import Counter
from functools import cache

from tokenmill.base.errors import name_some
from tokenmill.base.files import digest, find_record, stamp
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.faults import EARLIER
from tokenmill.steps.records import Doubt
from tokenmill.steps.table import needs_of, output_of, split_step

MISSING = "its output is missing"


class Survey:
    """One look at a run's results. Answers are remembered, so make a new one after any work."""

    def __init__(self, plan: Plan, trusted: str | None = None) -> None:
        """The step `trusted` counts as current, which spares looking at all that precedes it."""
        self.plan, self.trusted = plan, trusted
        self.cause = cache(self._cause)
        self.is_current = cache(self._is_current)
        self.follows_from = cache(self._follows_from)
        self.lasting_needs = cache(self._lasting_needs)
        self.is_forced = cache(self._is_forced)
        self._record = cache(lambda step: plan.find_at(plan.paths.marker(step), Step))
        self._finding = cache(lambda step: (pair := split_step(step))[0].inspect(plan, pair[1]))

    def _lasting_needs(self, step: str) -> list[str]:
        """A step whose files are deleted after use stands for the steps that it needs."""
        found: list[str] = []
        for need in needs_of(self.plan, step):
            found += self.lasting_needs(need) if split_step(need)[0].disposable else [need]
        return list(dict.fromkeys(found))

    def _is_forced(self, step: str) -> bool:
        return step in self.plan.forced or any(map(self.is_forced, needs_of(self.plan, step)))

    def will_run(self, step: str) -> bool:
        return not self.is_current(step) or (bool(self.plan.forced) and self.is_forced(step))

    def waits_for(self, step: str, need: str) -> bool:
        """A finished shard does not need its raw files, so deleting those reruns nothing."""
        return not split_step(need)[0].disposable or self.is_current(need) or self.will_run(step)

    def _result(self, step: str) -> str:
        if not split_step(step)[0].recorded:
            return self._finding(step).result
        record = self._record(step)
        return record.result if record else ""

    def made_from(self, step: str) -> str:
        """A digest of what the steps before this one hold now."""
        needs = self.lasting_needs(step)
        if split_step(step)[0].disposable:  # Files of different attempts at a pass must not mix.
            needs = needs + needs_of(self.plan, step)
        return digest([(need, self._result(need)) for need in needs])

    def _cause(self, step: str) -> str | None:
        """Why this step itself must be done again. An earlier step's need to run does not count."""
        plan, kind = self.plan, split_step(step)[0]
        if not output_of(plan, step).exists():
            return MISSING
        if cause := self._finding(step).cause:
            return cause
        if not kind.recorded:
            return None
        if (record := self._record(step)) is None:
            return "its record is missing or damaged"
        if record.format < Step().format:
            return "an earlier release of tokenmill made it"
        if record.settings != plan.steps[step]:
            return "its settings, or tokenmill's version of it, have changed"
        for file in record.files:
            if not file.untouched():
                return f"{file.path} " + ("has changed" if stamp(file.path) else "is missing")
        if doubt := find_record(plan.paths.doubt(step), Doubt):
            return doubt.cause
        needs = self.lasting_needs(step)
        if record.made_from != self.made_from(step) and all(map(self._result, needs)):
            kinds = dict.fromkeys(split_step(need)[0].rule for need in needs)
            return f"it was made from other results of {name_some(kinds)} than those there now"
        return None

    def mended_faults(self) -> list[str]:
        """A notice for each fault of an earlier release for which shards must be redone."""
        causes = Counter(self.cause(f"tokenize/{shard}") or "" for shard in self.plan.shards)
        found = ((cause, count) for cause, count in causes.items() if cause.startswith(EARLIER))
        return [f"{count:,} shards are tokenized again, since {cause}" for cause, count in found]

    def _is_current(self, step: str) -> bool:
        return step == self.trusted or (
            self.cause(step) is None and all(map(self.is_current, self.lasting_needs(step)))
        )

    def _follows_from(self, step: str) -> bool:
        """Whether the records from `trusted` to `step` are of one run, whatever became of files."""
        # A step that keeps no record has no chain of its own. The next one's record covers it.
        if step == self.trusted or not split_step(step)[0].recorded:
            return True
        record = self._record(step)
        chained = record is not None and record.made_from == self.made_from(step)
        return chained and all(map(self.follows_from, self.lasting_needs(step)))

"""Notice a change of config that looks harmless, but gives other data than the last run did."""

from contextlib import suppress

from tokenmill.base.errors import UsageError, yaml_path
from tokenmill.base.files import DamagedRecord
from tokenmill.plan.model import Plan, last_plan
from tokenmill.plan.tokenizer import special_ids_of
from tokenmill.sources.resolve import Resolved
from tokenmill.tokenizer.vocabulary import DataTokenizer, Vocabulary


def _renamed(last: Plan, source: str, now: Resolved) -> str | None:
    """Sampling ranks documents by their files' names, and `max_files` chooses files by them."""
    files = (file for shard in last.sources[source].shards for file in last.shards[shard].files)
    file = next((file for file in files if file.path in now.names), None)
    if file is None or (name := now.names[file.path]) == file.name:
        return None
    old_root = last.sources[source].root or file.path.removesuffix(file.name).rstrip("/") or "."
    return (
        f"sources.{source}: its files have other names than in the last run ({file.name} is now "
        f"{name}), so a budget or `max_files` chooses other documents. To keep the names, set "
        f"`root: {yaml_path(old_root)}`"
    )


def _now_read(last: Plan, tokenizer: DataTokenizer) -> str | None:
    """The settings in the tokenizer's folder that the first release passed over."""
    vocabulary, settings = tokenizer.vocabulary, last.config.tokenizer
    if last.tokenizer.digest == vocabulary.plain_digest and vocabulary.changed_by:
        return ", ".join(vocabulary.changed_by)
    if last.tokenizer.digest == vocabulary.digest:
        with suppress(UsageError):
            plain = special_ids_of(Vocabulary(vocabulary.path, vocabulary.files), settings)
            if plain != special_ids_of(vocabulary, settings):
                return "bos_token or eos_token"
    return None


def changes_since_last_run(
    plan: Plan, resolved: dict[str, Resolved], tokenizer: DataTokenizer | None
) -> list[str]:
    last = None
    with suppress(DamagedRecord):  # The run that is about to start replaces it.
        last = last_plan(plan.paths)
    if last is None:
        return []
    found = (_renamed(last, name, now) for name, now in resolved.items() if name in last.sources)
    notices = [notice for notice in found if notice]
    if plan.config.tokenizer.train and last.tokenizer.folder != plan.tokenizer.folder:
        notices.append(
            "the tokenizer is not the last run's, so every id changes. To keep that one, set "
            f"`tokenizer: {{source: {last.tokenizer.path}}}`"
        )
    if tokenizer and last.tokenizer.special is None and (cause := _now_read(last, tokenizer)):
        notices.append(
            f"an earlier release did not read the tokenizer's {cause}, so its shards have wrong "
            "ids. Every shard is tokenized again"
        )
    return notices

"""Find the shards that an earlier release got wrong, so that only those are tokenized again."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path

from msgspec.structs import replace

from tokenmill.base.errors import TokenmillError
from tokenmill.formats.receipt import DETECTED, Receipt, ReceiptHeader, spare_path
from tokenmill.plan.model import Plan
from tokenmill.plan.tokenizer import exact_engines_of, frozen_tokenizer
from tokenmill.readers.fields import SPEAKERS, outer_of
from tokenmill.readers.model import SEPARATOR, Piece, ReadOptions
from tokenmill.readers.names import held_out_among, may_hold_data, passed_over_in
from tokenmill.readers.where import is_number_or_boolean
from tokenmill.tokenizer.exactness import FAST_ENGINES

EARLIER = "an earlier release"
# A source's shards have one shape, so the first that can be looked into answers for its folder.
_answers: dict[Path, bool] = {}


def _up_to_2659b65(plan: Plan, options: ReadOptions, receipt: ReceiptHeader) -> str | None:
    if receipt.engine in FAST_ENGINES and receipt.engine not in exact_engines_of(
        plan.tokenizer.path
    ):
        return f"used {receipt.engine}, which is not exact for this tokenizer"
    typed = any(map(is_number_or_boolean, chain(*options.where.values())))
    if typed and receipt.dropped.get("filtered"):
        return "compared the numbers and booleans of `where` as text"
    if options.where and options.format == "text":
        return "ignored `where` for text files"
    return None


def _once_a_source(plan: Plan, name: str, look: Callable[[], bool | None]) -> bool | None:
    if (folder := plan.paths.shard(name).parent.absolute()) not in _answers:
        with suppress(TokenmillError):
            if (answer := look()) is not None:
                _answers[folder] = answer
    return _answers.get(folder)


def _has_turns_out_of_order(plan: Plan, name: str, options: ReadOptions) -> bool:
    """Only a list at the top of a record was taken turn by turn."""
    pairs = [
        pair
        for pair in pairwise(options.text_fields)
        if outer_of(pair[0]) == outer_of(pair[1]) or SPEAKERS & {*pair}
    ]

    def look() -> bool | None:
        from tokenmill.readers.reader import parse, read

        if not os.path.exists(path := plan.shards[name].files[0].path):
            return None
        asking = replace(options, stored_fields=(*pairs[0], outer_of(pairs[0][0])))
        rows = [
            row
            for block in islice(read(Piece(path), asking), 2)
            for row in parse(block, asking).values.values()
        ]
        is_nested = "." in pairs[0][0]
        return any(
            isinstance(first, list)
            and isinstance(second, list)
            and not (is_nested and isinstance(outer, list) and pairs[0][0].count(".") == 1)
            for first, second, outer in rows
        )

    if not pairs:
        return False
    answer = _once_a_source(plan, name, look)
    return pairs[0][0].count(".") > 1 if answer is None else answer


def _has_false_marks(plan: Plan, name: str, receipt: ReceiptHeader) -> bool:
    """Whether an imported shard has special tokens within documents, or an EOS after another's."""

    def look() -> bool | None:
        import numpy as np

        from tokenmill.formats.shard import Shard

        tokenizer, path = frozen_tokenizer(plan), plan.paths.shard(name)
        for _, lengths, tokens in Shard(path if path.exists() else spare_path(path)).blocks():
            ends, bos, eos = np.cumsum(lengths), tokenizer.special.bos, tokenizer.special.eos
            marks = np.isin(tokens, tokenizer.special_ids)
            marks[ends - 1] &= tokens[ends - 1] != eos
            marks[ends - lengths] &= (tokens[ends - lengths] == eos) & (bos != eos)
            was_added = any("lacked the EOS" in text for text in receipt.notices)
            are_alike = (
                len(set(lengths[:-1].tolist())) == 1 or len(set(tokens[ends - 2].tolist())) == 1
            )
            return bool(marks.any()) or (was_added and are_alike)
        return None

    return bool(_once_a_source(plan, name, look))


def _up_to_e90833e(
    plan: Plan, name: str, options: ReadOptions, receipt: ReceiptHeader
) -> str | None:
    said = "\n".join(receipt.notices)
    held = said.partition("but read with the rest: ")[2].partition(". To keep")[0].split(", ")
    now_refused = (
        "a quote in line" in said and not options.trusts_quotes,
        "not as a special token" in said and not options.trusts_marks,
        "headers and all" in said,
        held[0] and held_out_among([*held, "train.txt", "train/1.txt"]),
        may_hold_data(passed_over_in(receipt.notices)),
    )
    if any(now_refused):
        return "went on after a notice about their files"
    if receipt.engine == "imported" and _has_false_marks(plan, name, receipt):
        return "misread the special tokens of a `tokenized` source"
    if options.more_fields and receipt.dropped.get("bad_record"):
        return "took a record that lacks one of several text fields for a bad one"
    if _has_turns_out_of_order(plan, name, options):
        return "put the turns of their chats out of order"
    return None


def fault_of(plan: Plan, name: str, receipt: ReceiptHeader) -> str | None:
    """Why a shard must be tokenized again, though its inputs and its tokenizer are the same."""
    options = plan.sources[plan.shards[name].source].options
    if receipt.encoding not in (None, options.encoding or DETECTED):
        return "its `encoding` has changed"
    fault = _up_to_2659b65(plan, options, receipt) if receipt.fixes < 1 else None
    if fault is None and receipt.fixes < 2:
        fault = _up_to_e90833e(plan, name, options, receipt)
    return fault and f"{EARLIER} {fault}"


def unseen_in(receipt: Receipt) -> set[str]:
    """Up to e90833e, a receipt had only a notice for a separator that was not found."""
    lacks_separator = any("is not in it, so it is one document" in text for text in receipt.notices)
    if receipt.fixes < 2 and lacks_separator and receipt.documents <= len(receipt.inputs):
        return {SEPARATOR}
    return set(receipt.unseen)

"""For each kind of attribute, the function that turns a batch of documents into its columns."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from tokenmill.config.filters import COUNTS
from tokenmill.formats.attributes import SIGNATURE_COLUMNS, Columns, Values
from tokenmill.plan.model import Attribute

LANGUAGE_CHARACTERS = 1000  # More would only be slower: the language is plain by then.


class Batch(NamedTuple):
    texts: list[str]
    encoded: list[bytes]  # The same texts in UTF-8.
    fields: tuple[str, ...]
    rows: list[list[Any] | None]  # Each document's values of `fields`. Plain text has none.
    keys: list[str]  # Those of a record that lacks one of the fields.
    known_by: list[bytes] | None = None  # What tells the documents apart, if their texts do not.


def _field(name: str, batch: Batch) -> Columns:
    number = batch.fields.index(name)
    return {name: Values.of(row[number] if row else None for row in batch.rows)}


def _with_line_feeds(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n") if b"\r" in text else text


def _quality(batch: Batch) -> Columns:
    from tokenmill.annotate.quality import count

    rows = count([_with_line_feeds(text) for text in batch.encoded])
    return dict(zip(COUNTS, rows.T, strict=True))


def _signature(batch: Batch) -> Columns:
    from tokenmill.annotate.minhash import signatures

    rows = signatures(batch.known_by or batch.encoded).view("<u8")
    return dict(zip(SIGNATURE_COLUMNS, rows.T, strict=True))


@cache
def _language_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _middle(text: str) -> str:
    """A page's start and end are often menus, in another language than its body."""
    text = text.replace("\r\n", "\n")
    start = max(0, len(text) - LANGUAGE_CHARACTERS) // 2
    return text[start : start + LANGUAGE_CHARACTERS]


def _language(batch: Batch) -> Columns:
    found = [_language_identifier().classify(_middle(text)) for text in batch.texts]
    return {
        "language": Values.of(code for code, _ in found),
        "language_score": Values.of(round(float(score), 3) for _, score in found),
    }


@cache
def annotator(attribute: Attribute) -> Callable[[Batch], Columns]:
    if attribute.kind == "field":
        return partial(_field, attribute.name)
    if attribute.kind == "function":
        from tokenmill.annotate.functions import ScoringFunction

        function = ScoringFunction(attribute)
        return lambda batch: function(batch.texts)
    return {"quality": _quality, "signature": _signature, "language": _language}[attribute.kind]

"""The Gopher and FineWeb filters, as limits on counts that are stored for each document.

Only counts are stored, never verdicts, so a limit can change without reading the text again.
The criteria, their order and their defaults are datatrove's.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import NDArray

SHORT_LINE = 30  # A line of at most this many characters is short.

# Lengths are in characters. A repeat is any occurrence after the first.
COUNTS: tuple[str, ...] = (
    "characters",
    "newlines",
    "hashes",
    "ellipses",
    # A token is a word or a punctuation mark. It has nothing to do with the run's tokenizer.
    "tokens",
    "words",
    "word_characters",
    "letter_tokens",
    "stop_words",
    # Each filter has its own idea of a line. Gopher quality uses `str.splitlines`.
    "lines",
    "bullet_lines",
    "ellipsis_lines",
    # Gopher repetition cuts paragraphs at two or more newlines, and rows at one or more.
    "paragraphs",
    "repeated_paragraphs",
    "repeated_paragraph_characters",
    "rows",
    "repeated_rows",
    "repeated_row_characters",
    # FineWeb takes the rows that are not blank.
    "filled_rows",
    "punctuated_rows",
    "short_rows",
    "repeated_filled_row_characters",
    *(f"top_{n}_gram_characters" for n in range(2, 5)),
    *(f"repeated_{n}_gram_characters" for n in range(5, 11)),
)


class Criterion(NamedTuple):
    """A document fails if its measure is under a "min" limit, or over a "max" limit."""

    setting: str
    bound: Literal["min", "max"]
    default: float
    meaning: str
    counted: str
    per: str | None = None  # The count to divide by.
    less: str | None = None  # A count to take from the divisor first.

    @property
    def needs(self) -> tuple[str, ...]:
        """The counts that `measure` reads."""
        return tuple(name for name in (self.counted, self.per, self.less) if name)

    def measure(self, counts: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        """One float64 a document. A share of nothing is 0."""
        value = counts[self.counted].astype("float64")
        if self.per is None:
            return value
        divisor = counts[self.per].astype("float64")
        if self.less is not None:
            divisor -= counts[self.less]
        share: NDArray[Any] = value / divisor.clip(min=1)
        return share


def _at_least(setting: str, default: float, meaning: str, *counts: str) -> Criterion:
    return Criterion(setting, "min", default, meaning, *counts)


def _at_most(setting: str, default: float, meaning: str, *counts: str) -> Criterion:
    return Criterion(setting, "max", default, meaning, *counts)


# fmt: off
FILTERS: dict[str, tuple[Criterion, ...]] = {
    "gopher_repetition": (
        _at_least("min_characters", 1, "characters", "characters"),
        _at_most("max_dup_para_frac", 0.3, "share of paragraphs that repeat",
                 "repeated_paragraphs", "paragraphs"),
        _at_most("max_dup_para_char_frac", 0.2, "share of text in repeated paragraphs",
                 "repeated_paragraph_characters", "characters"),
        _at_most("max_dup_line_frac", 0.3, "share of lines that repeat", "repeated_rows", "rows"),
        _at_most("max_dup_line_char_frac", 0.2, "share of text in repeated lines",
                 "repeated_row_characters", "characters"),
        *(
            _at_most(f"max_top_{n}_gram_frac", limit, f"share of text in the commonest {n}-gram",
                     f"top_{n}_gram_characters", "characters")
            for n, limit in {2: 0.2, 3: 0.18, 4: 0.16}.items()
        ),
        *(
            _at_most(f"max_dup_{n}_gram_frac", limit, f"share of text in repeated {n}-grams",
                     f"repeated_{n}_gram_characters", "characters")
            for n, limit in {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.1}.items()
        ),
    ),
    "gopher_quality": (
        _at_least("min_words", 50, "words", "words"),
        _at_most("max_words", 100_000, "words", "words"),
        _at_least("min_avg_word_length", 3, "mean word length", "word_characters", "words"),
        _at_most("max_avg_word_length", 10, "mean word length", "word_characters", "words"),
        _at_most("max_hash_ratio", 0.1, "hash signs per word or mark", "hashes", "tokens"),
        _at_most("max_ellipsis_ratio", 0.1, "ellipses per word or mark", "ellipses", "tokens"),
        _at_most("max_bullet_lines_ratio", 0.9, "share of lines that start with a bullet",
                 "bullet_lines", "lines"),
        _at_most("max_ellipsis_lines_ratio", 0.3, "share of lines that end in an ellipsis",
                 "ellipsis_lines", "lines"),
        _at_least("min_alpha_words_ratio", 0.8, "share of words and marks that hold a letter",
                  "letter_tokens", "tokens"),
        _at_least("min_stop_words", 2, "distinct English stop words", "stop_words"),
    ),
    "fineweb_quality": (
        _at_least("min_lines", 1, "lines that are not blank", "filled_rows"),
        _at_least("min_line_punct_ratio", 0.12, "share of lines that end a sentence",
                  "punctuated_rows", "filled_rows"),
        _at_most("max_short_line_ratio", 0.67, f"share of lines of up to {SHORT_LINE} characters",
                 "short_rows", "filled_rows"),
        _at_most("max_char_duplicates_ratio", 0.01, "share of text in repeated lines",
                 "repeated_filled_row_characters", "characters", "newlines"),
        _at_most("max_new_line_ratio", 0.3, "newlines per word or mark", "newlines", "tokens"),
    ),
}
# fmt: on

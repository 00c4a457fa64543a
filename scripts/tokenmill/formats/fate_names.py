"""What can become of a document, and the code of each fate in fates.npy."""

from collections.abc import Iterable

SPLIT_FATES = ("train", "valid", "test", "retrieval")
# A fate's code is its place here, so new ones go last.
FATES = (
    *SPLIT_FATES,
    "too_short",
    "too_long",
    "duplicate",
    "contaminated",
    "over_budget",
    "near_duplicate",
    "held_out_elsewhere",
    "gopher_quality",
    "gopher_repetition",
    "fineweb_quality",
    "held_out_earlier",
    "blocked",
)
CODE = {name: code for code, name in enumerate(FATES)}
FIRST_KEEP_CODE = 48


def fate_codes(keep: Iterable[str]) -> dict[str, int]:
    """The codes of a source whose `keep` names these fields."""
    return CODE | {f"keep:{name}": code for code, name in enumerate(keep, FIRST_KEEP_CODE)}

"""How megatron-core's releases differ, as data. Versions are the N of 0.N."""

import re
from dataclasses import dataclass, replace
from functools import cache

from tokenmill.base.errors import UsageError

DEFAULT_VERSION = "0.16"
OLDEST, NEWEST = 6, 21
DEFAULT_TEXT = "megatron.core.tokenizers.text.models.default_tokenizer.DefaultTokenizerText"
MEGATRON_TEXT = "megatron.core.tokenizers.text.text_tokenizer.MegatronTokenizerText"


@dataclass(frozen=True)
class Release:
    split_in_names: bool = False  # The split is in file names, and in a blend's description.
    # Blends may lack weights, and a single per-split prefix with a weight is no blend.
    unweighted_blends: bool = False
    wide_sample_index: bool = False
    surplus_in_size: bool = True  # A blend's size includes its parts' surplus.
    renormalize_key: bool = False
    # A "clamped" ramp-up stops at the end of training, and an "ignored" one has no effect.
    rampup: str = "unclamped"
    eval_interval_optional: bool = False
    stops_by_samples: bool = False  # Training also ends once --train-samples are consumed.
    tokenizer_class: str | None = None  # If this is None, each tokenizer type has its own class.
    hf_switches_on: bool = False  # The default of use_fast and include_special_tokens.


CHANGES: dict[int, dict[str, object]] = {
    7: {"split_in_names": True, "unweighted_blends": True},
    8: {"wide_sample_index": True},
    9: {"renormalize_key": True, "rampup": "clamped"},
    10: {"wide_sample_index": False},
    11: {"renormalize_key": False, "surplus_in_size": False},
    15: {"tokenizer_class": DEFAULT_TEXT},
    17: {"hf_switches_on": True},
    18: {"rampup": "ignored"},
    20: {"tokenizer_class": MEGATRON_TEXT},
    21: {"eval_interval_optional": True, "stops_by_samples": True},
}


@cache
def release(minor: int) -> Release:
    found = Release()
    for since, changes in CHANGES.items():
        if since <= minor:
            found = replace(found, **changes)  # type: ignore[arg-type]
    return found


def parse_version(version: str, has_paste: bool) -> int:
    match = re.fullmatch(r"(?:core_)?[vr]?(\d+)\.(\d+)(\.\d+)?([a-z+.][\w.+]*)?", version)
    major, minor = (int(match[1]), int(match[2])) if match else (0, 0)
    if major == 0 and OLDEST <= minor <= NEWEST:
        return minor
    if (major, minor) > (0, NEWEST) and has_paste:
        return NEWEST
    raise UsageError(
        f"megatron-core {version} is unknown; tokenmill knows 0.{OLDEST} to 0.{NEWEST}. "
        "For a newer release or a fork, also paste a description.txt that it wrote (`description`, "
        "--description) or its tokenizer object (`tokenizer_object`, --tokenizer-object)."
    )

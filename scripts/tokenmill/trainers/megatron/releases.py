"""How megatron-core's releases differ, as data. Versions are the N of 0.N."""

import re
from dataclasses import dataclass, replace
from functools import cache

from tokenmill.errors import UsageError

DEFAULT_VERSION = "0.16"
OLDEST, NEWEST = 6, 21
DEFAULT_TEXT = "megatron.core.tokenizers.text.models.default_tokenizer.DefaultTokenizerText"
MEGATRON_TEXT = "megatron.core.tokenizers.text.text_tokenizer.MegatronTokenizerText"


@dataclass(frozen=True)
class Release:
    split_in_names: bool = False  # also the `split` key of a blend's description
    unweighted_blends: bool = False  # also: one weighted per-split prefix is no blend
    wide_sample_index: bool = False
    surplus_in_size: bool = True  # a blend's size includes its parts' surplus
    renormalize_key: bool = False
    rampup: str = "unclamped"  # or "clamped", or "ignored"
    eval_interval_optional: bool = False
    tokenizer_class: str | None = None  # None: a class for each tokenizer type
    hf_switches_on: bool = False  # the default of use_fast and include_special_tokens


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
    21: {"eval_interval_optional": True},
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
        "For a newer "
        "release or a fork, also paste a description.txt that it wrote (`description`, "
        "--description) or its tokenizer object (`tokenizer_object`, --tokenizer-object)."
    )

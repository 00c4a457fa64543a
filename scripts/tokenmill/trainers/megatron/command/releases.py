"""How megatron-core's releases differ. Versions are the N of 0.N."""

import re

from tokenmill.base.errors import UsageError

DEFAULT_VERSION = "0.16"
OLDEST, NEWEST = 6, 21
DEFAULT_TEXT = "megatron.core.tokenizers.text.models.default_tokenizer.DefaultTokenizerText"
MEGATRON_TEXT = "megatron.core.tokenizers.text.text_tokenizer.MegatronTokenizerText"


class Release:
    def __init__(self, minor: int) -> None:
        # The split is in file names, and in a blend's description.
        self.split_in_names = minor >= 7
        # Blends may lack weights, and a single per-split prefix with a weight is no blend.
        self.unweighted_blends = minor >= 7
        self.wide_sample_index = minor in (8, 9)
        self.surplus_in_size = minor <= 10  # A blend's size includes its parts' surplus.
        self.renormalize_key = minor in (9, 10)
        self.clamps_rampup = minor >= 9  # A ramp-up stops at the end of training.
        self.ignores_rampup = minor >= 18
        self.eval_interval_optional = minor >= 21
        self.stops_by_samples = minor >= 21  # Training also ends once --train-samples are consumed.
        self.has_one_tokenizer_class = minor >= 15  # Before, each type had a class of its own.
        self.tokenizer_class = MEGATRON_TEXT if minor >= 20 else DEFAULT_TEXT
        self.hf_switches_on = minor >= 17  # The default of use_fast and include_special_tokens.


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

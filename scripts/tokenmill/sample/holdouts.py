"""Choose each document's split from the hash of its text, so that no text is in two splits."""

import numpy as np

from tokenmill.config.model import Holdout
from tokenmill.formats.fates import CODE
from tokenmill.formats.shard import Array
from tokenmill.ranks import mix


def split_by_text(hashes: Array, holdout: Holdout) -> Array:
    """Valid and test lie at opposite ends of the hash's range, so resizing one spares the other."""
    fates = np.full(len(hashes), CODE["train"], np.uint8)
    if holdout.retrieval:
        share = holdout.retrieval / (1 - holdout.valid - holdout.test)
        fates[mix(hashes.copy()) < int(share * 2**64)] = CODE["retrieval"]
    fates[hashes < int(holdout.valid * 2**64)] = CODE["valid"]
    fates[~hashes < int(holdout.test * 2**64)] = CODE["test"]
    return fates

"""What can become of a document. A fate's place in FATES is its code in fates.npy."""

SPLIT_FATES = ("train", "valid", "test", "retrieval")
FATES = (*SPLIT_FATES, "too_short", "too_long", "duplicate", "contaminated", "over_budget")

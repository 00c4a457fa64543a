"""Which fast engines are known to give exactly the reference's ids for a tokenizer.

An engine may accept a tokenizer and still treat one of its features wrongly, on texts so rare that
no sample of documents shows it. So this module lists the features that are allowed, and any other
sends the tokenizer to the reference. tests/tokenizer/test_exactness.py tries them on random models.
"""

import re
from collections import Counter

import msgspec

from tokenmill.tokenizer.rank_files import reads_alike
from tokenmill.tokenizer.specs import MARK_SPACES, PREPEND, Spec, steps_of, vocab_of
from tokenmill.tokenizer.vocabulary import Vocabulary

FAST_ENGINES = ("gigatoken", "fastokens")
BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]


def sentencepiece_spec(vocabulary: Vocabulary) -> Spec | None:
    """A BPE model with byte fallback as a tokenizer.json, converted as transformers does it."""
    from gigatoken._load.sentencepiece import sentencepiece_to_tokenizer_json

    try:
        converted = sentencepiece_to_tokenizer_json(vocabulary.files[vocabulary.main])
        return msgspec.json.decode(converted, type=Spec)
    except ValueError:
        return None


def _only_space_runs_tie(tied: set[str], pieces: list[str]) -> bool:
    """Llama gives all its runs of spaces one score. Each run then simply grows from the left."""
    return tied == {piece for piece in pieces if "▁" in piece[1:]} and {*"".join(tied)} == {"▁"}


def sentencepiece_obstacle(vocabulary: Vocabulary, spec: Spec | None = None) -> str | None:
    """Why merging by a list, as tokenizer.json does, may give other ids than sentencepiece."""
    if (spec := spec or sentencepiece_spec(vocabulary)) is None:
        return "is not BPE with byte fallback"
    if steps_of(spec["normalizer"]) not in ([PREPEND, MARK_SPACES], [MARK_SPACES]):
        return "normalizes text"
    processor, pieces = vocabulary.processor, list(spec["model"]["vocab"])
    ids = list(range(len(pieces)))
    if any(not token["special"] for token in spec["added_tokens"]) or any(processor.is_unused(ids)):
        return "has user-defined or unused pieces"
    reserved = {token["content"] for token in spec["added_tokens"]}
    reserved |= {pieces[processor.unk_id()], *BYTE_PIECES}
    normal = {
        piece: score
        for piece, score in zip(pieces, processor.get_score(ids), strict=True)
        if piece not in reserved
    }
    # sentencepiece merges characters before it falls back to bytes, and never touches these others.
    if not {"▁", *"".join(normal)} <= normal.keys() or any(len(piece) == 1 for piece in reserved):
        return "has pieces whose characters are no pieces"
    merged = {piece: score for piece, score in normal.items() if len(piece) > 1}
    if any(a in reserved or b in reserved or a + b in reserved for a, b in spec["model"]["merges"]):
        return "has pieces that spell its special ones"
    # Among equal scores sentencepiece merges the leftmost pair, while a list has a fixed order.
    counts = Counter(merged.values())
    tied = {piece for piece, score in merged.items() if counts[score] > 1}
    has_one_tie = len({merged[piece] for piece in tied}) == 1
    if tied and not (has_one_tie and _only_space_runs_tie(tied, list(merged))):
        return "has tied scores"
    return None


def _plain_added_tokens(tokens: list[Spec]) -> bool:
    """A fast engine gets no special tokens, so none may hide another token in the reference."""
    matched = [token for token in tokens if not token["special"]]
    if any(token.get("single_word") or token.get("rstrip") for token in matched):
        return False
    special = "\0".join(token["content"] for token in tokens if token["special"])
    starts, ends = (set(re.findall(side, special)) for side in (r"(?:^|\0)(.)", r"(.)(?:\0|$)"))
    return not any(
        name in special or not starts.isdisjoint(name[1:]) or not ends.isdisjoint(name[:-1])
        for name in (token["content"] for token in matched)
    )


def _byte_level_engines(normalizers: list[Spec], splitters: list[Spec]) -> tuple[str, ...]:
    if normalizers not in ([], [{"type": "NFC"}]) or not splitters:
        return ()
    *before, last = splitters
    if last["type"] != "ByteLevel" or (before and last.get("add_prefix_space")):
        return ()
    for step in before:
        regex = step.get("pattern", {}).get("Regex")
        isolates = step.get("behavior") == "Isolated" and not step.get("invert")
        if not (step["type"] == "Digits" or (regex and isolates and reads_alike(regex))):
            return ()
    # gigatoken splits by exactly one pattern, whether the tokenizer has none or two.
    return FAST_ENGINES if bool(before) != last.get("use_regex", True) else ("fastokens",)


def _byte_fallback_engines(
    spec: Spec, normalizers: list[Spec], splitters: list[Spec]
) -> tuple[str, ...]:
    if spec["model"].get("ignore_merges") or not all(map(vocab_of(spec).__contains__, BYTE_PIECES)):
        return ()
    if normalizers in ([PREPEND, MARK_SPACES], [MARK_SPACES]):
        # Gemma splits at spaces after it has replaced them all, which does nothing.
        idle = all(
            step.get("pattern") == {"String": " "} and not step.get("invert") for step in splitters
        )
        return FAST_ENGINES if idle else ()
    marks = [
        (step["type"], step.get("replacement"), "prepend_scheme" in step) for step in splitters
    ]
    return ("gigatoken",) if not normalizers and marks == [("Metaspace", "▁", True)] else ()


def exact_engines(spec: Spec) -> tuple[str, ...]:
    """The fast engines that may be given this tokenizer.json, the fastest first."""
    model = spec["model"]
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if "merges" not in model or has_affixes or not _plain_added_tokens(spec["added_tokens"]):
        return ()
    normalizers, splitters = steps_of(spec.get("normalizer")), steps_of(spec.get("pre_tokenizer"))
    if model.get("byte_fallback"):
        engines = _byte_fallback_engines(spec, normalizers, splitters)
    else:
        engines = _byte_level_engines(normalizers, splitters)
    merges = msgspec.json.decode(msgspec.json.encode(model["merges"]), type=list[msgspec.Raw])
    if len(set(map(bytes, merges))) < len(merges):  # gigatoken ranks a repeated merge otherwise.
        return tuple(engine for engine in engines if engine != "gigatoken")
    return engines


def fast_spec(vocabulary: Vocabulary) -> tuple[Spec, tuple[str, ...]]:
    """The tokenizer as a fast engine is to load it, and the engines that are exact for it."""
    spec = sentencepiece_spec(vocabulary) if vocabulary.is_sentencepiece else vocabulary.spec()
    if spec is None or (vocabulary.is_sentencepiece and sentencepiece_obstacle(vocabulary, spec)):
        return {}, ()
    engines = ("gigatoken",) if vocabulary.is_sentencepiece else exact_engines(spec)
    # The engines match every added token in a text, and a special one must stay plain text.
    return spec | {"added_tokens": [t for t in spec["added_tokens"] if not t["special"]]}, engines

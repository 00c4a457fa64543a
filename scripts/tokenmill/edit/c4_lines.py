"""C4's rules for lines, as datatrove has them: keep the lines that look like sentences."""

import re

CITATION = re.compile(r"\[(?:\d*|edit|citation needed)\]")
SENTENCE_BREAK = re.compile(r"""[.!?]["'”’)\]]{0,3}\s""")
ENDINGS = (".", "?", "!", '"', "'")
POLICIES = ["terms of use", "privacy policy", "cookie policy"]
POLICIES += ["uses cookies", "use of cookies", "use cookies"]
# A page that has none of these needs no closer look.
HINTS = ("{", "lorem ipsum", "javascript", "cookie", "terms of use", "privacy policy")
LONGEST_WORD, FEWEST_WORDS, FEWEST_SENTENCES = 1000, 3, 5


def _has_long_word(line: str) -> bool:
    half = LONGEST_WORD // 2  # Such a word must cover one of these stretches.
    has_gap = any(line.find(" ", at, at + half) < 0 for at in range(0, len(line) - half + 1, half))
    return has_gap and max(map(len, line.split())) > LONGEST_WORD


def c4_lines(text: str) -> str | None:
    """None if the whole page is dropped."""
    has_brackets = "[" in text
    lowered = (CITATION.sub("", text) if has_brackets else text).lower()
    is_suspect, kept = any(map(lowered.__contains__, HINTS)), []
    for whole in map(str.strip, text.splitlines()):
        line = CITATION.sub("", whole) if has_brackets and "[" in whole else whole
        if not line.endswith(ENDINGS) or line.endswith("..."):
            continue
        if len(whole.split(None, FEWEST_WORDS - 1)) < FEWEST_WORDS:
            continue
        if len(whole) > LONGEST_WORD and _has_long_word(whole):
            continue
        if is_suspect:
            if "lorem ipsum" in (lowered := line.lower()):
                return None
            if "javascript" in lowered:
                continue
            if "{" in line:
                return None
            if any(map(lowered.__contains__, POLICIES)):
                continue
        kept.append(line)
    sentences = len(kept)
    for line in kept:
        if sentences >= FEWEST_SENTENCES:
            break
        sentences += len(SENTENCE_BREAK.findall(line))
    return "\n".join(kept).strip() if sentences >= FEWEST_SENTENCES else None

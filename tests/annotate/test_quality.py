"""The quality kernels against plain Python, and the filters against datatrove's verdicts."""

import gzip
import json
import re
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support import SAMPLES, make_texts, needs_samples, run
from tokenmill.annotate import characters
from tokenmill.annotate.characters import code_points, kind_table
from tokenmill.annotate.kernels.hashing import find_firsts, hash_codes, scratch_for
from tokenmill.annotate.kernels.tokens import read_token
from tokenmill.annotate.quality import STOP_WORDS, count
from tokenmill.config.filters import COUNTS, FILTERS, SHORT_LINE

PARTS = [
    *"abIé字🙂17 .,:/'’-—…#•!。_(=\n\r\t\xa0\u2028",
    *["the ", "of ", "The ", "...", "\n\n", "\r\n", "://", "a line that is thirty long, so"],
]
parts = st.lists(st.sampled_from(PARTS), max_size=30).map("".join)
# Drawing from a few phrases makes lines and long n-grams repeat.
texts = st.lists(parts, min_size=1, max_size=4).flatmap(
    lambda phrases: st.lists(st.sampled_from([*phrases, "\n", "\n\n"]), max_size=20).map("".join)
)
RUN = re.compile(r"[^\W_]+")
BRIDGE = re.compile(r"((?:[^\w\s]|_)+)[^\W_]+")
MARK = re.compile(r"\.+|-+|(?<=[^\W\d_])['’][^\W_]+|.")


def plain_separates(before, marks, after):
    if re.search(r"[-–—~…]|\.\.", marks):
        return True
    dividers = "'’:/<>=" if before.isdigit() else ",'’:/<>="
    return len(marks) == 1 and marks in dividers and not after.isdigit()


def plain_token_end(text, start):
    if not (run := RUN.match(text, start)):
        return MARK.match(text, start).end()
    end = run.end()
    while bridge := BRIDGE.match(text, end):
        is_url = re.search(r"[^\W_]://[^\W_]", text[start : bridge.end()])
        if not is_url and plain_separates(text[end - 1], bridge[1], text[bridge.end(1)]):
            return end
        end = bridge.end()
    is_initial = re.fullmatch(r"(.*\.)?[^\W\d_]", text[start:end])
    return end + bool(is_initial and re.match(r"\.(?!\.)", text[end:]))


def split(text, token_end):
    tokens, at = [], 0
    while found := re.compile(r"\S").search(text, at):
        at = token_end(text, found.start())
        tokens.append(text[found.start() : at])
    return tokens


def kernel_token_end(text, start):
    return read_token(code_points(text), kind_table(), start)[0]


def repeats(pieces):
    later = [piece for index, piece in enumerate(pieces) if piece in pieces[:index]]
    return len(later), sum(map(len, later))


def top_ngram(tokens, n):
    grams = Counter(" ".join(tokens[at : at + n]) for at in range(len(tokens) - n + 1))
    return sum(len(gram) * times for gram, times in grams.most_common(1))


def repeated_ngrams(tokens, n):
    seen, total, at = set(), 0, 0
    while at + n <= len(tokens):
        gram = tuple(tokens[at : at + n])
        total += sum(map(len, gram)) if gram in seen else 0
        at += n if gram in seen else 1
        seen.add(gram)
    return total


def plain_counts(text):
    tokens = split(text, plain_token_end)
    words = [token for token in tokens if set(token) - set(characters.PUNCTUATION)]
    lines = [line.strip() for line in text.splitlines()]
    paragraphs, rows = re.split(r"\n{2,}", text.strip()), re.split(r"\n+", text)
    filled = [row for row in rows if row.strip()]
    return {
        "characters": len(text),
        "newlines": text.count("\n"),
        "hashes": text.count("#"),
        "ellipses": text.count("...") + text.count("…"),
        "tokens": len(tokens),
        "words": len(words),
        "word_characters": sum(map(len, words)),
        "letter_tokens": sum(any(map(str.isalpha, token)) for token in tokens),
        "stop_words": len(set(STOP_WORDS) & set(tokens)),
        "lines": len(lines),
        "bullet_lines": sum(line.startswith(("•", "-")) for line in lines),
        "ellipsis_lines": sum(line.endswith(("...", "…")) for line in lines),
        "paragraphs": len(paragraphs),
        "repeated_paragraphs": repeats(paragraphs)[0],
        "repeated_paragraph_characters": repeats(paragraphs)[1],
        "rows": len(rows),
        "repeated_rows": repeats(rows)[0],
        "repeated_row_characters": repeats(rows)[1],
        "filled_rows": len(filled),
        "punctuated_rows": sum(row[-1] in characters.SENTENCE_ENDS for row in filled),
        "short_rows": sum(len(row) <= SHORT_LINE for row in filled),
        "repeated_filled_row_characters": repeats(filled)[1],
        **{f"top_{n}_gram_characters": top_ngram(tokens, n) for n in range(2, 5)},
        **{f"repeated_{n}_gram_characters": repeated_ngrams(tokens, n) for n in range(5, 11)},
    }


def columns(texts):
    return dict(zip(COUNTS, count([text.encode() for text in texts]).T, strict=True))


def fails(rule, counts):
    measure = rule.measure(counts)
    return measure < rule.default if rule.bound == "min" else measure > rule.default


@pytest.mark.parametrize(
    "tokens",
    [
        "It|'s| 3.14|,| not| 1,000|.",
        "J.| Doe| of| the| U.S.| waits|...| and|/|or| well|-|known|--|no",
        "(|https://a.org/b-c?d=e|)| x_1| 12:30| a@b.org",
    ],
)
def test_tokens_of_english(tokens):
    assert split(tokens.replace("|", ""), kernel_token_end) == tokens.replace(" ", "").split("|")


@settings(max_examples=300)
@given(parts)
def test_tokens_are_those_of_plain_python(text):
    assert split(text, kernel_token_end) == split(text, plain_token_end)


@settings(max_examples=200)
@given(texts)
@example("")
@example("\n")
@example("a " * 40)
@example("the be to of and that have with")
def test_counts_are_those_of_plain_python(text):
    assert {name: column[0] for name, column in columns([text]).items()} == plain_counts(text)


@given(st.lists(st.integers(0, 9) | st.integers(0, 2**64 - 1), max_size=200))
def test_first_occurrences(keys):
    scratch = scratch_for(len(keys))
    find_firsts(np.array(keys, np.uint64), scratch.slots, scratch.firsts)
    assert scratch.firsts[: len(keys)].tolist() == [keys.index(key) for key in keys]


def test_similar_rows_have_different_hashes():
    rows = ["", "\0", "\0\0", *(f"{number:b}" for number in range(5000))]
    assert len({hash_codes(code_points(row)) for row in rows}) == len(rows)


def test_spaces_and_line_breaks_are_pythons():
    everything = list(map(chr, range(0x3100)))
    assert set(characters.SPACES) == set(filter(str.isspace, everything))
    assert set(characters.LINE_BREAKS) == {one for one in everything if one.splitlines() == [""]}


def decoded(batch):
    return [
        codes[start:end].tolist()
        for _, codes, bounds in characters.batches(batch)
        for start, end in pairwise(bounds)
    ]


@given(st.lists(st.lists(st.text() | st.just("ascii " * 20)).map("".join)))
def test_decoding_is_pythons(batch):
    assert decoded([text.encode() for text in batch]) == [list(map(ord, text)) for text in batch]


@given(st.binary())
@example(b"\xf7\xbf\xbf\xbf\xe5\x80")
def test_bad_utf8_stays_inside_its_text_and_the_tables(data):
    bad, good = decoded([data, b"\x80a"])
    assert max(bad, default=0) < len(kind_table())
    assert good == [0xFFFD, ord("a")]


def test_batching_changes_nothing(monkeypatch):
    monkeypatch.setattr(characters, "BATCH_BYTES", 500)
    batch = [b"", b"a.", b"b\r", b"\n\xff\xe5", "\U0010ffff".encode()]
    batch += [*map(str.encode, make_texts(30)), b""]
    rows = count(batch)
    assert rows.dtype == np.uint32
    assert rows.tolist() == [count([text])[0].tolist() for text in batch]
    assert count([]).shape == (0, len(COUNTS))


def test_a_text_of_nothing_but_tokens_fits():
    counts = columns(["!?" * 100_000])
    assert counts["tokens"] == 200_000
    assert counts["repeated_10_gram_characters"] == 199_990


def test_every_count_serves_a_rule_and_every_measure_is_finite():
    rules = [rule for rules in FILTERS.values() for rule in rules]
    assert {name for rule in rules for name in rule.needs} == set(COUNTS)
    assert len({rule.setting for rule in rules}) == len(rules)
    counts = columns(["", "\n", "...", "word"])
    for rule in rules:
        assert rule.measure(counts).dtype == np.float64
        assert np.isfinite(rule.measure(counts)).all()


def test_filters_load_without_numpy():
    run(
        sys.executable,
        "-c",
        "import sys, tokenmill.config.filters; assert 'numpy' not in sys.modules",
    )


def write_inner(folder, answer):
    head = "from tokenmill.base.compiled import kernel\n"
    (folder / "inner.py").write_text(f"{head}@kernel\ndef inner(): return {answer}\n")


def call_outer(folder, **env):
    return run(
        sys.executable, "-Bc", "import outer; print(outer.outer())", cwd=folder, env=env
    ).stdout


@pytest.fixture
def two_kernels(tmp_path):
    write_inner(tmp_path, 1)
    (tmp_path / "outer.py").write_text(
        "from inner import *\n@kernel\ndef outer(): return inner()\n"
    )
    return tmp_path


def test_an_edit_to_a_called_kernel_is_noticed(two_kernels):
    assert call_outer(two_kernels, NUMBA_CACHE_DIR="") == "1\n"
    assert list(two_kernels.glob("__pycache__/outer*.nbi"))
    write_inner(two_kernels, 2)
    assert call_outer(two_kernels, NUMBA_CACHE_DIR="") == "2\n"


def test_kernels_run_where_no_cache_can_be_written(two_kernels):
    blocked = two_kernels / "__pycache__"
    blocked.touch()  # A file in the folder's place stops even root.
    assert (
        call_outer(two_kernels, NUMBA_CACHE_DIR="", XDG_CACHE_HOME=str(blocked), HOME=str(blocked))
        == "1\n"
    )


@needs_samples
@pytest.mark.parametrize("name", FILTERS)
def test_verdicts_on_c4_are_datatroves(name):
    golden = json.loads(Path(__file__).with_name("curation-verdicts.json").read_text())["files"]
    agreed = []
    for path in (path for path in golden if "c4" in path):
        with (gzip.open if path.endswith(".gz") else open)(SAMPLES / path, "rb") as lines:
            counts = columns([json.loads(line)["text"] for line in lines])
        dropped = np.any([fails(rule, counts) for rule in FILTERS[name]], axis=0)
        agreed.extend(dropped == [reason is not None for reason in golden[path][name]])
    assert len(agreed) > 1000
    assert np.mean(agreed) >= 0.99

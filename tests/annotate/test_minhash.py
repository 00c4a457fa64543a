"""MinHash signatures against plain Python, and on pairs of known similarity."""

import hashlib
import random
import re
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import make_texts
from tokenmill.annotate import characters
from tokenmill.annotate.characters import alphabet, code_points, kind_table
from tokenmill.annotate.kernels.hashing import ODD
from tokenmill.annotate.kernels.shingles import hash_words
from tokenmill.annotate.minhash import PERMUTATIONS, signatures

PARTS = [*"aBÉßЖж字かก🙂17٣ .,-\n", "e\u0301", " word ", " and so on ", "3.5"]
texts = st.lists(st.sampled_from(PARTS), max_size=80).map("".join)
PAGE = "On 3 May the café in Große Straße sold its well-known cake for 4.50 to all who came by."


def plain_words(text):
    letters = unicodedata.normalize("NFKD", text).casefold().replace("٣", "3").replace(",", ".")
    bare = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return re.findall(r"\d+(?:\.\d+)*|[字かก]|[a-zж]+", bare)


def plain_hash(word):
    digest = 2 * ord(word[0]) + word[0].isdigit()
    for letter in word[1:]:
        digest = (digest * int(ODD) + 2 * ord(letter)) % 2**64
    return digest


def plain_mix(values):
    digest = int(ODD)
    for value in values:
        digest = (digest ^ value) * int(ODD) % 2**64
        digest ^= digest >> 32
    return digest * int(ODD) % 2**64


def plain_signature(text):
    words = [plain_hash(word) for word in plain_words(text)]
    shingles = [plain_mix(words[at : at + 5]) >> 32 for at in range(len(words) - 4)]
    if not shingles:
        return [0] * 112
    minima = [min((a * x + b) % 2**32 for x in shingles) for a, b in PERMUTATIONS.T.tolist()]
    return [plain_mix([least]) >> 56 for least in minima]


def sign(*texts):
    return signatures([text.encode() for text in texts])


def equal_share(first, second):
    return np.mean(np.equal(*sign(first, second)))


@settings(max_examples=200)
@given(texts)
def test_words_are_those_of_plain_python(text):
    words = np.empty(len(text) + 1, np.uint64)
    found = hash_words(code_points(text), alphabet(), words)
    assert words[1 : found + 1].tolist() == [plain_hash(word) for word in plain_words(text)]


@given(st.lists(texts, max_size=4))
def test_signatures_are_those_of_plain_python(batch):
    assert sign(*batch).tolist() == [plain_signature(text) for text in batch]


@pytest.mark.parametrize(
    "variant",
    [
        PAGE.upper(),
        PAGE.replace("é", "e"),
        PAGE.replace("ß", "ẞ"),
        unicodedata.normalize("NFD", PAGE),
        PAGE.replace(" ", " \n\xa0"),
        PAGE.replace("-", " — ").replace("cake", "“cake”,"),
        PAGE.replace("known", "kno\xadwn").replace("May", "Ｍａｙ"),
    ],
)
def test_what_is_ignored(variant):
    assert equal_share(PAGE, variant) == 1


def test_korean_is_the_same_composed_or_not():
    text = "모든 인간은 태어날 때부터 자유로우며 그 존엄과 권리에 있어 동등하다"
    assert sign(text).any()
    assert equal_share(text, unicodedata.normalize("NFD", text)) == 1


def test_numbers_count():
    assert equal_share(PAGE, PAGE.replace("3", "28").replace("4.50", "1,200")) < 0.7
    assert equal_share("What is 12 plus 30? It is 42.", "What is 11 plus 7? It is 18.") < 0.1


@pytest.mark.parametrize("five", ["a b c d e", "人人生而自", "ひらがなだ", "กขคงจ"])
def test_a_signature_needs_five_words(five):
    assert sign(five, five[:-1], "", "?!").any(axis=1).tolist() == [True, False, False, False]


def test_batching_changes_nothing(monkeypatch):
    monkeypatch.setattr(characters, "BATCH_BYTES", 500)
    batch = [b"", b"1 2 3 4 5.", b"6 a \xff b c d", *map(str.encode, make_texts(30)), b""]
    rows = signatures(batch)
    assert rows.dtype == np.uint8 and rows.flags.c_contiguous
    assert rows.tolist() == [signatures([text])[0].tolist() for text in batch]
    assert signatures([]).shape == (0, 112)


def test_stored_results_stay_valid():
    """If this fails, counts and signatures differ from those that users already hold."""
    arrays = [kind_table(), *alphabet(), sign(PAGE)]
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    assert digest[:16] == "42b2e8bbefcd7d62"


def planted_pairs(pairs):
    """Yield a text, an edited copy, and the Jaccard similarity of their 5-grams."""
    generator = random.Random(0)
    vocabulary = ["".join(generator.choices("abcdefghij", k=6)) for _ in range(5000)]
    for _ in range(pairs):
        words = generator.choices(vocabulary, k=generator.randint(100, 400))
        rate = generator.uniform(0, 0.06)
        edited = [
            generator.choice(vocabulary) if generator.random() < rate else word for word in words
        ]
        a, b = ({tuple(one[at : at + 5]) for at in range(len(one) - 4)} for one in (words, edited))
        yield " ".join(words), " ".join(edited), len(a & b) / len(a | b)


def test_planted_pairs_are_found_and_others_are_not():
    originals, copies, similarities = zip(*planted_pairs(1500), strict=True)
    jaccard, equal = np.array(similarities), sign(*originals) == sign(*copies)
    share = equal.mean(axis=1)
    linked = (share >= 0.8) & equal.reshape(-1, 14, 8).all(axis=2).any(axis=1)
    assert linked[jaccard >= 0.9].mean() >= 0.98
    assert (jaccard[linked] >= 0.7).mean() >= 0.98
    assert abs((share - jaccard).mean()) < 0.01
    assert (share - jaccard).std() < 0.045


def test_unrelated_texts_agree_only_by_chance():
    rows = sign(*(original for original, _, _ in planted_pairs(200)))
    assert (rows[1:] == rows[:-1]).mean() < 2 / 256

"""Real tokenizers from the hub. `make test-all` runs this under tokenizers 0.2x and 1.x."""

import functools
import json
import shutil

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from hosts import Host
from support import make_texts, tokenmill, write_config, write_jsonl
from texts import FRAGMENTS, awkward_text, busy_threads, shard_of
from tokenmill.tokenizer.engines import fastest_engine
from tokenmill.tokenizer.load import load_vocabulary
from tokenmill.tokenizer.reference import load_reference

pytestmark = pytest.mark.hub
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5, BERT = "google-t5/t5-small", "google-bert/bert-base-uncased"
EOS = {GPT2: 50256, SMOL: 2, T5: 1, BERT: 102}
REWRITE = hasattr(tokenizers.Tokenizer, "compile")
TEXTS = [*make_texts(20), *(f"a {fragment}b{fragment} c" for fragment in FRAGMENTS)]
vocabulary_of = functools.cache(load_vocabulary)


@functools.cache
def library_encode(repo):
    """The library on the hub's own file, with no tokenmill code in between."""
    tokenizer = tokenizers.Tokenizer.from_file(str(vocabulary_of(repo).path))
    if REWRITE:
        encode = functools.partial(tokenizer.compile().encode, encode_special_tokens=True)
    else:
        tokenizer.encode_special_tokens, encode = True, tokenizer.encode
    return lambda text: encode(text, add_special_tokens=False).ids


@functools.cache
def engine_of(repo):
    reference = load_reference(vocabulary_of(repo))
    return fastest_engine(vocabulary_of(repo), lambda: reference) or reference


def comparable(repo, text):
    """The library lets T5's special tokens through as pieces; tokenmill does not."""
    return repo != T5 or not any(name in text for name in ("</s>", "<unk>", "<pad>"))


@pytest.mark.parametrize(
    ("repo", "engine"),
    [
        (GPT2, "gigatoken"),
        (SMOL, "tokenizers" if REWRITE else "fastokens"),
        (T5, "tokenizers"),
        (BERT, "tokenizers"),
    ],
)
def test_a_hub_id_gives_the_librarys_ids_with_one_eos(tmp_path, repo, engine):
    receipt, documents = shard_of(tmp_path, TEXTS, vocabulary_of(repo))
    assert receipt.engine.startswith(engine)
    for text, ids in zip(TEXTS, documents, strict=True):
        assert ids.count(EOS[repo]) == 1 and ids[-1] == EOS[repo]
        assert not comparable(repo, text) or ids[:-1] == library_encode(repo)(text)


@pytest.mark.parametrize("repo", EOS)
@settings(max_examples=300)
@given(text=awkward_text)
def test_awkward_text_gets_the_librarys_ids(repo, text):
    ids = engine_of(repo).encode([text])[0].tolist()
    assert EOS[repo] not in ids
    assert not comparable(repo, text) or ids == library_encode(repo)(text)


@pytest.mark.parametrize(
    ("repo", "names"), [(GPT2, ["vocab.json", "merges.txt"]), (BERT, ["vocab.txt"])]
)
def test_vocab_files_alone_equal_tokenizer_json(tmp_path, repo, names):
    (folder := tmp_path / "tokenizer").mkdir()
    for name in names:
        shutil.copy(vocabulary_of(repo).path.with_name(name), folder)
    assert load_vocabulary(folder).digest == load_vocabulary(folder / names[0]).digest
    _, documents = shard_of(tmp_path, TEXTS, load_vocabulary(folder))
    assert documents == [[*library_encode(repo)(text), EOS[repo]] for text in TEXTS]


def test_t5s_unigram_model_gives_sentencepieces_ids(tmp_path):
    path = vocabulary_of(T5).path.with_name("spiece.model")
    reference = sentencepiece.SentencePieceProcessor(model_file=str(path))
    _, documents = shard_of(tmp_path, TEXTS, load_vocabulary(path))
    assert documents == [[*reference.encode(text), 1] for text in TEXTS]


@pytest.mark.parametrize("repo", EOS)
@settings(max_examples=2)
@given(seed=st.integers(1, 100))
def test_cutting_a_long_text_for_the_reference_keeps_its_ids(repo, seed):
    text = " \n".join(make_texts(700, seed))
    reference = load_reference(vocabulary_of(repo))
    assert reference.splits_at_spaces
    assert np.array_equal(reference.encode([text])[0], library_encode(repo)(text))


@pytest.mark.parametrize("repo", [GPT2, SMOL])
def test_a_long_document_starts_no_thread(tmp_path, repo):
    letters = np.random.default_rng(0).choice(np.frombuffer(b"etaoins ", np.uint8), 8 << 20)
    path = write_jsonl(tmp_path / "a.jsonl", [letters.tobytes().decode()])
    assert busy_threads(path, vocabulary_of(repo).path, threads=1) == 1


@pytest.mark.parametrize("repo", [GPT2, SMOL])
@pytest.mark.parametrize("text", ["xcovidy", "x <pad> y"])
def test_added_tokens_that_an_engine_misreads_get_the_references_ids(tmp_path, repo, text):
    spec = json.loads(vocabulary_of(repo).path.read_text())
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added = [{"content": "covid", "single_word": True}]
    if "pad" in text:
        added = [{"content": "<pad>", "special": True}, {"content": "pad>"}]
    first = len(spec["model"]["vocab"])
    spec["added_tokens"] += [plain | token | {"id": id} for id, token in enumerate(added, first)]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    vocabulary = load_vocabulary(tmp_path)
    _, documents = shard_of(tmp_path, [*make_texts(400), text], vocabulary)
    assert documents[-1][:-1] == load_reference(vocabulary).encode([text])[0].tolist()


def test_a_hub_tokenizer_is_fetched_once(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["some text"])
    words = ["tokenize", "a.jsonl", "a.npy", "--tokenizer", BERT]
    cache = {"HF_ASSETS_CACHE": str(tmp_path / "assets")}
    tokenmill(*words, cwd=tmp_path, env=cache)
    with Host() as host:
        tokenmill(*words, cwd=tmp_path, env=cache | {"HF_ENDPOINT": host.url})
        assert host.requests == []


def test_the_lock_file_pins_a_tokenizers_commit(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["One."])
    write_config(
        tmp_path,
        {"name": "t", "tokenizer": {"source": GPT2}, "sources": {"s": {"files": "a.jsonl"}}},
    )
    tokenmill("plan", cwd=tmp_path)
    text, commit = (
        (lock := tmp_path / "tokenmill.lock").read_text(),
        vocabulary_of(GPT2).path.parent.name,
    )
    assert json.loads(text)["tokenizers"] == {GPT2: commit}
    lock.write_text(text.replace(commit, "0" * 40))
    said = tokenmill("plan", cwd=tmp_path, status=2, env={"HF_HUB_OFFLINE": "1"}).stderr
    assert f"{GPT2}@{'0' * 40}" in said

"""The files that upstream code wrote, against `tokenmill index`."""

import hashlib
import json
import shlex

import pytest

from indexing import SMALL, doctor, files_in, index, write_documents, write_prefix
from support import ROOT
from tokenmill.trainers.megatron.command.counts import count_samples
from tokenmill.trainers.megatron.command.flags import parse_trainer
from tokenmill.trainers.megatron.command.tokenizer_object import tokenizer_object

GOLDEN = ROOT / "tests/golden"
KINDS = {
    "files": "megatron-deepspeed",
    "files_megatron_deepspeed": "megatron-deepspeed-bert",
    "files_megatron_lm_2021_02": "megatron-bert-2021",
}
CASES = {path.stem: json.loads(path.read_text()) for path in sorted(GOLDEN.glob("*.json"))}
TOKENIZERS = CASES.pop("mcore-tokenizer-identifiers")
RUNS = [(name, key) for name, case in CASES.items() for key in KINDS if key in case]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def numbers(given):
    if isinstance(given, list):
        return given
    lcg, found = given["lcg"], []
    state = lcg["seed"]
    for _ in range(lcg["count"]):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        found.append(lcg["min"] + (state >> 33) % (lcg["max"] - lcg["min"] + 1))
    return found


def set_up(case):
    """Write the case's data, and return its flags."""
    for prefix, lengths in case.get("document_lengths", {}).items():
        write_prefix(prefix, numbers(lengths))
    for prefix, corpus in case.get("corpus", {}).items():
        lengths, counts = corpus["sentence_lengths"], corpus["sentences_per_document"]
        write_prefix(prefix, numbers(lengths), numbers(counts))
    words = []
    for name, value in case["flags"].items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [f"--{name}", *map(str, values)]
    return words


def test_no_golden_case_is_left_out():
    assert len(CASES) == 29
    assert len(RUNS) == 38


@pytest.mark.parametrize(("name", "key"), RUNS)
def test_index_writes_what_upstream_wrote(name, key):
    case, kind = CASES[name], KINDS[key]
    words = set_up(case)
    counts = count_samples(parse_trainer(kind, None, words))
    assert [*counts.phases, counts.valid, counts.test] == case["target_sizes"]

    if any(file.get("shape") == [0, 3] for file in case[key].values()):
        assert "no sample to consume" in index(shlex.join(words), kind, status=1).err
        assert files_in() == {}
        return
    index(shlex.join(words), kind)
    written = {
        path: hashlib.sha256(data).hexdigest() if path.endswith(".npy") else data.decode()
        for path, data in files_in().items()
    }
    assert written == {path: f.get("text") or f["sha256_file"] for path, f in case[key].items()}
    doctor(shlex.join(words), kind)


@pytest.mark.parametrize("releases", TOKENIZERS)
def test_tokenizer_objects_equal_each_release(releases):
    ends = [int(version.split(".")[1]) for version in releases.split(" to ")]
    for minor in range(ends[0], ends[-1] + 1):
        for flags, wanted in TOKENIZERS[releases].items():
            trainer = parse_trainer("megatron-core", f"0.{minor}", flags.split())
            # As text, since the order of the keys is hashed too.
            assert json.dumps(tokenizer_object(trainer)) == json.dumps(wanted), (minor, flags)


def test_a_known_megatron_core_hash():
    write_documents("d/a")
    flags = f"{SMALL} --train-iters 100 --tokenizer-type NullTokenizer --vocab-size 1000"
    index(f"{flags} --data-path d/a --split 90,5,5")
    name = "490d4e03789945927e504a7e09612372-GPTDataset-train-description.txt"
    assert f"d/a/cache/GPTDataset_indices/{name}" in files_in()

"""`tokenmill doctor`: each thing that it can find."""

import io
import pickle
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from indexing import (
    NULL,
    SMALL,
    doctor,
    files_in,
    index,
    write_documents,
    write_prefix,
    write_sentences,
)

FLAGS = f"{SMALL} {NULL} --data-path d/a --split 8,1,1"
GPT, DEEPSPEED, OLD_BERT = "megatron-core", "megatron-deepspeed", "megatron-bert-2021"


@pytest.fixture(autouse=True)
def _with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sentences("d/a")
    write_sentences("d/b", seed=1)


def one(pattern):
    return sorted(Path().rglob(pattern))[0]


def verdicts(done):
    return [line.split(" (")[0] for line in done.out.splitlines() if not line.startswith(" ")]


def details(done, split):
    """What is said under the last cache of a split, which is its blend if it has one."""
    lines = done.out.rpartition(f"{split}: miss")[2].splitlines()[1:]
    end = next((n for n, line in enumerate(lines) if not line.startswith(" ")), len(lines))
    return [line.strip() for line in lines[:end]]


def test_nothing_built_is_a_miss_and_doctor_writes_nothing():
    done = doctor(FLAGS, status=1)
    assert verdicts(done) == ["train: miss", "valid: miss", "test: miss"]
    assert "holds no cache" in done.out
    assert "tokenmill index" in done.err
    assert sorted(path.name for path in Path("d").iterdir()) == ["a.bin", "a.idx", "b.bin", "b.idx"]


def test_each_split_has_its_own_verdict():
    index(FLAGS)
    assert verdicts(doctor(FLAGS)) == ["train: hit", "valid: hit", "test: hit"]
    done = doctor(f"{FLAGS} --eval-interval 25", status=1)
    assert verdicts(done) == ["train: hit", "valid: miss", "test: hit"]
    assert details(done, "valid")[1:] == ["num_samples: 48 there, 24 here"]


@pytest.mark.parametrize(
    ("kind", "change", "wanted"),
    [
        (GPT, "--data-path ./d/a", "dataset_path: 'd/a' there, './d/a' here"),
        (GPT, "--seed 1", "random_seed: 1234 there, 1 here"),
        (GPT, "--split '8, 1, 1'", "split: '8,1,1' there, '8, 1, 1' here"),
        (GPT, "--vocab-size 2000", "tokenizer.vocab_size: '1000' there, '2000' here"),
        ("megatron-core-bert", "--mask-prob 0.2", "masking_probability: 0.15 there, 0.2 here"),
        (DEEPSPEED, "--data-path ./d/a", "Data prefix: 'd/a' there, './d/a' here"),
        (DEEPSPEED, "--seed 1", "Random seed: '1234' there, '1' here"),
        (OLD_BERT, "--seed 1", "seed: '1234' there, '1' here"),
        (OLD_BERT, "--train-iters 51", "samples: '200' there, '204' here"),
    ],
)
def test_a_miss_names_the_field_that_differs_from_the_nearest_cache(kind, change, wanted):
    index(FLAGS, kind)
    index(f"{FLAGS} --seq-length 16 --train-iters 9 --seed 5", kind)  # a farther one
    nearest, *fields = details(doctor(f"{FLAGS} {change}", kind, status=1), "train")
    assert Path(nearest.removeprefix("the nearest cache is ")).is_file()
    assert fields == [wanted]


def test_a_cache_of_another_release_differs_in_its_tokenizer():
    index(FLAGS)
    done = doctor(FLAGS, status=1, options="--trainer-version 0.18")
    assert details(done, "train")[1:] == ["tokenizer.pad_id: absent there, '-1' here"]


@pytest.mark.parametrize(("kind", "field"), [(GPT, "dataset_path"), (DEEPSPEED, "Data prefix")])
def test_a_blends_miss_names_the_part(kind, field):
    flags = f"{FLAGS} --data-cache-path c --data-path 3 d/a 1"
    index(f"{flags} d/b", kind)
    done = doctor(f"{flags} ./d/b", kind, status=1)
    assert verdicts(done)[:3] == ["train: hit", "train: miss", "train: miss"]
    assert details(done, "train")[1:] == [f"datasets[1].{field}: 'd/b' there, './d/b' here"]


def test_a_blend_with_no_cache_path_is_not_a_failure():
    flags = f"{FLAGS} --data-path 3 d/a 1 d/b"
    assert "rebuilds its blends" in index(flags).err
    assert verdicts(doctor(flags))[:3] == ["train: hit", "train: hit", "train: not cached"]


def test_a_cache_in_the_default_folder_is_pointed_out():
    index(FLAGS)
    said = doctor(f"{FLAGS} --data-cache-path c", status=1).out
    assert "it is in d/a/cache/GPTDataset_indices, but --data-cache-path sends" in said


@pytest.mark.parametrize("name", ["shuffle_index.npy", "description.txt"])
def test_a_missing_file_is_named(name):
    index(FLAGS)
    (path := one(f"*-train-{name}")).unlink()
    assert details(doctor(FLAGS, status=1), "train") == [
        f"{path.name} is missing from {path.parent}"
    ]


def saved(array, save=np.save):
    save(file := io.BytesIO(), array)
    return file.getvalue()


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-4],
        lambda data: data[:40],
        lambda data: b"",
        lambda data: data.replace(b"shape", b"sh{pe"),
        lambda data: saved(np.int32(3)),
        lambda data: saved(np.arange(3), np.savez),
        lambda data: saved(np.array([Touch()])),
        lambda data: pickle.dumps(Touch()),
    ],
)
def test_a_damaged_array_is_reported_and_index_mends_it(damage):
    index(FLAGS)
    sound, path = files_in(), one("*-valid-sample_index.npy")
    path.write_bytes(damage(path.read_bytes()))
    done = doctor(FLAGS, status=1)
    assert verdicts(done) == ["train: hit", "valid: unsound", "test: hit"]
    assert f"{path} is truncated, or not an array" in done.out
    index(FLAGS)
    assert files_in() == sound


def test_either_integer_width_is_sound_but_floats_are_not():
    index(FLAGS)
    path = one("*-train-sample_index.npy")
    np.save(path, np.load(path).astype(np.int64))
    doctor(FLAGS)
    np.save(path, np.load(path).astype(np.float64))
    assert "train: unsound" in doctor(FLAGS, status=1).out


@pytest.mark.parametrize("kind", [OLD_BERT, "megatron-core-bert"])
def test_a_cached_empty_map_is_reported_whether_or_not_the_data_is_mended(kind):
    index(FLAGS, kind)
    np.save(path := one("*.npy"), np.empty((0, 3), np.uint32))
    assert f"{path} is an empty map" in doctor(FLAGS, kind, status=1).out
    write_prefix("d/a", [7, 9])
    done = doctor(FLAGS, kind, status=1)
    assert f"{path} is an empty map" in done.out
    assert "no sample to consume" in done.err


@pytest.mark.parametrize("kind", [GPT, DEEPSPEED, OLD_BERT, "megatron-core-bert"])
def test_a_cache_from_before_the_corpus_grew_does_not_fit(kind):
    flags = f"{FLAGS} --split 1"
    index(flags, kind)
    write_sentences("d/a", 900)
    done = doctor(flags, kind, status=1)
    assert verdicts(done) == ["train: unsound"]
    assert "does not fit d/a.idx" in done.out


def test_the_same_lengths_in_another_order_do_not_fit():
    write_prefix("d/a", range(1, 300))
    index(f"{FLAGS} --split 1")
    write_prefix("d/a", range(299, 0, -1))
    assert "sample_index.npy does not fit" in doctor(f"{FLAGS} --split 1", status=1).out


def test_an_old_index_cache_that_wins_the_lookup_is_reported_and_mended():
    flags = f"{FLAGS} --split 1"
    write_documents("d/a", 400, seed=1)
    index(f"{flags} --data-cache-path c", DEEPSPEED)
    write_documents("d/a", 300)
    index(flags, DEEPSPEED)
    write_documents("d/a", 400, seed=1)
    said = doctor(f"{flags} --data-cache-path c", DEEPSPEED, status=1).out
    assert "d/index-cache wins the lookup over c" in said
    assert "built from other data" in said
    index(f"{flags} --data-cache-path c", DEEPSPEED)
    assert verdicts(doctor(f"{flags} --data-cache-path c", DEEPSPEED)) == ["train: hit"]


@pytest.mark.parametrize("text", [b"\xff\xfe", b"[1]", b"", b'{"datasets": 3}'])
def test_a_garbled_description_nearby_does_not_hide_the_nearest_cache(text):
    index(FLAGS)
    one("*.txt").with_name("0-GPTDataset-train-description.txt").write_bytes(text)
    done = doctor(f"{FLAGS} --seed 1", status=1)
    assert details(done, "train")[1:] == ["random_seed: 1234 there, 1 here"]


def test_a_blend_of_the_aarch64_wheel_is_sound_but_one_unfair_pick_is_not():
    flags = f"{SMALL} {NULL} --data-path 0.7 d/a 0.3 d/b --split 1,0,0 --data-cache-path c"
    index(flags)
    usual, picks = np.load(one("*dataset_index.npy")), []

    def store():
        np.save(one("*dataset_index.npy"), np.array(picks, np.int16))
        np.save(one("*dataset_sample_index.npy"), [picks[:n].count(p) for n, p in enumerate(picks)])

    for step in range(len(usual)):  # That wheel multiplies and subtracts with one rounding.
        shares = enumerate((0.7, 0.3))
        behind = [float(Fraction(w) * max(step, 1) - picks.count(part)) for part, w in shares]
        picks.append(behind.index(max(behind)))
    store()
    before = files_in()
    doctor(flags), index(flags)
    assert picks != usual.tolist() and files_in() == before
    picks[:2] = picks[1::-1]
    store()
    assert verdicts(doctor(flags, status=1))[-1] == "train: unsound"

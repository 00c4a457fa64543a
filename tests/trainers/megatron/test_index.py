"""`tokenmill index`: the loops, early refusals, stale caches, bundles and the workflow."""

import itertools
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tokenmill as api
from indexing import (
    NULL,
    SMALL,
    command,
    doctor,
    files_in,
    index,
    prepare_bundle,
    write_documents,
    write_prefix,
    write_sentences,
)
from support import BIN, run, tokenmill
from tokenmill.base import compiled
from tokenmill.formats.indexed import Indexed, write_idx
from tokenmill.trainers.megatron.caches import build
from tokenmill.trainers.megatron.caches.arrays import blend, gpt, masked
from tokenmill.trainers.megatron.caches.model import BlendRecipe
from tokenmill.trainers.megatron.command.flags import CORE, KINDS, MASKED, OLD_BERT

FLAGS = f"{SMALL} {NULL} --decoder-seq-length 32"
ALWAYS, NEVER = 0, 10**15  # compile


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compiled.steps_asked.clear()


def write_for(kind, prefix, count=200, seed=0):
    (write_sentences if kind in MASKED else write_documents)(prefix, count, seed)


def everything():
    return sorted(Path().rglob("*"))


@pytest.mark.parametrize("size", [0, 1, 2, 3, 10, 623, 624, 625, 1024, 1025, 70_000])
def test_the_compiled_shuffle_is_numpys(size, monkeypatch):
    monkeypatch.setattr(compiled, "PYTHON_STEPS", -1)
    shuffle, reference = gpt.shuffler(size, [size]), np.random.RandomState(size)
    for _ in range(3):  # each call must leave the generator where numpy would
        ours, theirs = np.arange(size, dtype=np.int32), np.arange(size)
        shuffle(ours)
        reference.shuffle(theirs)
        assert ours.tolist() == theirs.tolist()


def test_the_64_bit_generator_is_the_standard_one():
    outputs = np.concatenate(list(itertools.islice(masked.mt19937_64(5489), 33)))
    assert outputs[9999] == 9981545732273789042


@pytest.mark.parametrize("kind", KINDS)
def test_compiled_and_plain_loops_write_the_same_bytes(kind, monkeypatch):
    monkeypatch.setattr(gpt, "BLOCK", 37)
    write_for(kind, "a")
    write_for(kind, "b", seed=1)
    if kind not in MASKED:
        write_prefix("b", [0, 0, 65535, 3, 0, 65534, 70000, 32, 64, 0] * 3)
    found = []
    for steps in ALWAYS, NEVER:
        monkeypatch.setattr(compiled, "PYTHON_STEPS", steps)
        index(f"{FLAGS} --train-iters 700 --data-path 2 a 1 b --split 8,1,1", kind)
        found.append(files_in())
        for path in found[-1]:
            Path(path).unlink()
    assert found[0] == found[1]
    assert len(found[0]) >= 6


@pytest.mark.parametrize("shape", ["equal", "random", "skewed", "few", "exhaustive"])
def test_every_blend_loop_picks_the_part_furthest_behind(shape, monkeypatch):
    numbers, size = np.random.RandomState(0), 2000
    weights = {
        "equal": np.ones(40),
        "random": numbers.rand(60),
        "skewed": numbers.lognormal(0, 3, 60),
        "few": np.array([1.0, 1.0, 1.0]),
        "exhaustive": numbers.multinomial(size - 30, [1 / 30] * 30) + 1,
    }[shape]
    shares = (weights / weights.sum()).tolist()
    once = shape == "exhaustive"
    counts, wanted = [0] * len(shares), []
    for step in range(size):
        live = [k for k in range(len(shares)) if not once or counts[k] < weights[k]]
        best = max(live, key=lambda k: shares[k] * max(step, 1) - counts[k])
        wanted.append((best, counts[best]))
        counts[best] += 1
    for steps in ALWAYS, NEVER:
        monkeypatch.setattr(compiled, "PYTHON_STEPS", steps)
        recipe = BlendRecipe([], weights.tolist() if once else shares, size, "int16", once)
        parts, samples, drawn = blend.build_blend(recipe)
        assert list(zip(parts.tolist(), samples.tolist(), strict=True)) == wanted
        assert drawn.tolist() == counts


@pytest.mark.parametrize(("setting", "value"), [("DOCUMENTS_AT_ONCE", 7), ("SENTENCES_AT_ONCE", 1)])
def test_a_sample_map_does_not_depend_on_how_the_work_is_cut(setting, value, monkeypatch):
    write_sentences("a", 20)
    flags = f"{FLAGS} --train-iters 900 --data-path a --split 1"
    index(flags, "megatron-core-bert")
    monkeypatch.setattr(masked, setting, value)
    assert "are sound" in index(flags, "megatron-core-bert").out


def test_many_passes_over_little_data_are_made_together(monkeypatch):
    write_prefix("a", [5] * 4, [2, 2])
    calls, loop = [], masked._rows_loop
    monkeypatch.setattr(masked, "_rows_loop", lambda *args: calls.append(1) or loop(*args))
    index(f"{FLAGS} --train-iters 2500 --data-path a --split 1", "megatron-bert-2021")
    assert np.load(next(Path().glob("*.npy"))).shape == (10_000, 3)
    assert len(calls) < 20


def test_small_inputs_never_load_the_compiler():
    write_documents("a")
    write_sentences("s")
    lines = [
        f"{FLAGS} --train-iters 3000 --data-cache-path c --split 1 --data-path {'1 a ' * 300}",
        f"{FLAGS} --data-path s --split 8,1,1",
    ]
    script = (
        f"import sys, indexing; indexing.index({lines[0]!r}); "
        f"indexing.index({lines[1]!r}, 'megatron-core-bert'); print('numba' in sys.modules)"
    )
    tests = str(Path(__file__).parents[2])
    assert run(sys.executable, "-c", script, env={"PYTHONPATH": tests}).stdout == "False\n"


def test_many_small_parts_add_up_to_compiling():
    chosen = [compiled.compiled_if_worth_it(400_000, gpt._shuffle_loop) for _ in range(4)]
    assert [loop is not None for loop in chosen] == [False, False, True, True]


@pytest.mark.parametrize("kind", [kind for kind in MASKED if not kind.endswith("t5")])
def test_two_one_sentence_documents_are_refused_with_cause_and_remedy(kind):
    write_prefix("my-bert_text_sentence", [7, 9])
    flags = (
        "--seq-length 512 --global-batch-size 8 --train-iters 2000000 --eval-iters 10 "
        "--eval-interval 100 --split 34,33,33 --data-path my-bert_text_sentence "
        "--tokenizer-type BertWordPieceLowerCase --vocab-file vocab.txt"
    )
    before = everything()
    said = tokenmill("index", "--trainer", kind, "--", *flags.split(), status=1).stderr
    assert "my-bert_text_sentence.idx" in said
    assert "0 of them have 2 or more sentences" in said
    assert "no sample to consume: 0" in said
    assert "--split-sentences" in said
    assert everything() == before


GPT, DEEPSPEED, BERT = "megatron-core", "megatron-deepspeed", "megatron-core-bert"
# The trainer, its data as (lengths, sentences per document), more flags, and what must be said.
REFUSALS = {
    "no documents": (GPT, [[50] * 10], "--split 98,1,1", "valid split has 0 documents (--split"),
    "no documents, DeepSpeed": (DEEPSPEED, [[50] * 10], "--split 98,1,1", "nothing to read"),
    "no documents, T5": ("megatron-core-t5", [[50] * 10], "--split 98,1,1", "0 documents"),
    "no data": (GPT, [[]], "--split 1", "train split has 0 documents"),
    "no tokens": (GPT, [[50] * 9 + [0]], "--split 9,0,1", "test split has 1 documents"),
    "no sample": (GPT, [[50] * 9 + [3]], "--split 9,1 --full-validation", "not one sample of 32"),
    "long sentences": (BERT, [[513, 5] * 4, [2] * 4], "--split 1", "none over 512 tokens"),
    "only the last split": (BERT, [[5] * 7, [2, 2, 2, 1]], "--split 2,1,1", "the test split"),
    "no sentences": ("megatron-core-t5", [[], [0, 0]], "--split 1", "1 or more sentences"),
    "negative length": (GPT, [[5] * 9], "--split 1", "damaged: a length is negative"),
    "epochs": (DEEPSPEED, [[50] * 9], "--split 1 --train-data-exact-num-epochs 2", "not 200"),
    "overdraw": (
        GPT,
        [[33]],
        "--split 1 --train-iters 1 --data-cache-path c --data-path 1000 a" + " 1 a" * 9,
        "would draw 12 samples from this part, which holds 5",
    ),
    "overdraw, BERT": (
        BERT,
        [[5, 5], [2]],
        "--split 1 --train-iters 1 --data-path 1000 a" + " 1 a" * 9,
        "would draw 12 samples from this part, which holds 5",
    ),
    "overdraw, DeepSpeed": (
        DEEPSPEED,
        [[33]],
        "--split 1 --train-data-exact-num-epochs 1 --data-path 1 a 1 a",
        "would draw about 101 samples from this part, which holds 1",
    ),
}


@pytest.mark.parametrize("options", ["", "--bundle out"])
@pytest.mark.parametrize("name", REFUSALS)
def test_hopeless_data_is_refused_before_anything_is_written(name, options):
    kind, data, flags, wanted = REFUSALS[name]
    write_prefix("a", *data)
    if name == "negative length":
        patch("a.idx", 34, np.int32(-5))
    before = everything()
    said = index(f"{FLAGS} --data-path a {flags}", kind, status=1, options=options).err
    assert said.splitlines()[-1].startswith("error: a.idx")
    assert wanted in said
    assert everything() == before


def patch(path, offset, value):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(bytes(value.data))


@pytest.mark.parametrize(
    ("damage", "wanted"),
    [
        (lambda: Path("a.idx").unlink(), "a.idx does not exist"),
        (lambda: Path("a.bin").unlink(), "a.bin: No such file"),
        (lambda: Path("a.idx").write_bytes(b"text"), "a.idx is not a Megatron index"),
        (lambda: Path("a.idx").write_bytes(Path("a.idx").read_bytes()[:-1]), "a.idx is truncated"),
        (lambda: Path("a.bin").write_bytes(b"12"), "a.bin has 2 bytes, but its .idx describes 40"),
        (lambda: patch("a.idx", 34 + 12 * 4 + 8, np.int64(99)), "documents are out of order"),
    ],
)
def test_damaged_data_is_named(damage, wanted):
    write_prefix("a", [5] * 4, [2, 2])
    damage()
    assert wanted in index(f"{FLAGS} --data-path a --split 1", BERT, status=1).err
    assert files_in() == {}


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_of_other_data_is_replaced_and_a_sound_one_is_left(kind, tmp_path):
    flags = f"{FLAGS} --train-iters 5 --data-path a --split 1"
    write_for(kind, "a")
    index(flags, kind)
    stale = files_in()
    write_for(kind, "a", 300, seed=1)
    assert "built from other data" in index(flags, kind).err
    assert files_in().keys() == stale.keys()
    doctor(flags, kind)
    inodes = [Path(path).stat().st_ino for path in stale]
    assert "are sound" in index(flags, kind).out
    assert [Path(path).stat().st_ino for path in stale] == inodes


def test_a_replacement_that_is_cut_short_is_a_miss_and_not_a_mixed_hit(monkeypatch):
    flags = f"{FLAGS} --data-path a --split 1"
    write_documents("a")
    index(flags)
    write_documents("a", 300, seed=1)
    save = build.save_array

    def save_one_then_fail(path, array):
        save(path, array)
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(build, "save_array", save_one_then_fail)
        index(flags, status=1)
    assert "train: miss" in doctor(flags, status=1).out
    index(flags)
    doctor(flags)


def test_processes_that_index_at_once_write_each_file_once():
    write_documents("a")
    flags = f"{FLAGS} --data-path a --split 8,1,1"
    words = [BIN / "tokenmill", "index", "--trainer", GPT, "--", *flags.split()]
    running = [subprocess.Popen(words, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    said = sorted(process.communicate()[0].split(" in ")[0] for process in running)
    assert said == ["The caches", "The caches", "Wrote 12 files"]
    assert len(files_in()) == 12
    doctor(flags)


def test_offsets_past_two_gibibytes_do_not_wrap():
    lengths = [np.full(3, 2**30, np.int32), np.empty(0, np.int32), np.full(2, 2**31 - 1, np.int32)]
    write_idx(Path("a.idx"), 4, lengths, [np.array([2, 1], np.int32), np.array([2], np.int32)])
    data, total = Indexed("a"), 3 * 2**30 + 2 * (2**31 - 1)
    with open("a.bin", "wb") as sparse:
        sparse.truncate(4 * total)
    assert data.offsets.tolist() == [0, 2**32, 2**33, 3 * 2**32, 3 * 2**32 + 4 * (2**31 - 1)]
    assert data.first_sequences.tolist() == [0, 2, 3, 5]
    assert data.count_tokens(0, 5) == data.token_start(5) == total


@pytest.mark.parametrize("steps", [ALWAYS, NEVER])
def test_a_sample_index_past_two_billion_tokens(steps, monkeypatch):
    monkeypatch.setattr(compiled, "PYTHON_STEPS", steps)
    write_idx(Path("a.idx"), 8, [np.full(9, 10**9, np.int32)], [np.ones(9, np.int32)])
    with open("a.bin", "wb") as file:
        file.truncate(18 * 10**9)  # a hole
    index(f"{FLAGS} --seq-length 7000000 --data-path a --split 1 --data-cache-path c")
    rows = np.load(next(Path("c").glob("*sample_index.npy")))
    assert rows.tolist() == [list(divmod(at, 10**9)) for at in range(0, 9 * 10**9, 7_000_000)]


def arrays_in(folder):
    return sorted(data for path, data in files_in(folder).items() if path.endswith(".npy"))


def cache_folder(flags):
    words = shlex.split(flags)
    if "--data-cache-path" in words:
        return Path(words[words.index("--data-cache-path") + 1])
    return Path(words[words.index("--split") - 1]).parent  # old BERT's maps lie beside the data


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("paths", ["d/a", "3 d/a 1 e/a"])
def test_a_bundle_of_existing_data_keeps_its_split_and_order(kind, paths):
    write_for(kind, "d/a")
    write_for(kind, "e/a", seed=1)
    flags = f"{FLAGS} --data-path {paths} --split 70,20,10 --data-cache-path c"
    index(flags, kind, options="--bundle out")
    assert not Path("c").exists()
    staged = command("stage out --scratch scratch").out
    assert "--split 70,20,10" in staged
    doctor(f"{FLAGS} {staged}", kind)
    index(flags, kind)
    in_place = arrays_in("d") + arrays_in("e") if kind in OLD_BERT else arrays_in("c")
    assert arrays_in(cache_folder(staged)) == sorted(in_place)


def test_a_bundle_reads_back_the_documents_of_each_split():
    write_documents("a", 100)
    index(f"{FLAGS} --data-path a --split 70,20,10", options="--bundle out")
    numbers = {s: [int(ids[0]) - 5 for ids in api.open("out", s)] for s in ("valid", "test")}
    assert numbers == {"valid": list(range(70, 90)), "test": list(range(90, 100))}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory, model):
    found = {}
    for unit, kinds in ("document", [GPT, DEEPSPEED]), ("sentence", MASKED):
        trainers = dict.fromkeys(kinds, FLAGS)
        bundle = prepare_bundle(tmp_path_factory.mktemp(unit), model, unit, trainers)
        found |= dict.fromkeys(kinds, bundle)
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_the_workflows_caches_are_named_for_each_nodes_path(kind, bundles, tmp_path):
    for scratch in tmp_path / "node0", tmp_path / 'nöde "1"':
        staged = command(["stage", bundles[kind], "--scratch", scratch, "--for", kind]).out
        assert cache_folder(staged).is_relative_to(scratch)
        said = doctor(f"{FLAGS} {staged}", kind).out
        assert all(f"{split}: hit ({scratch}" in said for split in ("train", "valid", "test"))
        for path in cache_folder(staged).glob("*Dataset-*description.txt") if kind in CORE else []:
            description = json.loads(path.read_text())
            assert description.get("datasets", [description])[0]["dataset_path"].startswith(
                str(scratch)
            )


@pytest.mark.parametrize("kind", KINDS)
def test_exec_builds_for_the_commands_real_flags(kind, bundles):
    flags = f"{FLAGS} --train-iters 70 --seed 7 --data-path gone --split 1,1,1"
    check = [BIN / "tokenmill", "doctor", "--trainer", kind, "--", *flags.split()]
    done = tokenmill("exec", bundles[kind], "--scratch", "scratch", "--for", kind, "--", *check)
    assert "train: hit" in done.stdout
    assert "one is built for them" in done.stderr

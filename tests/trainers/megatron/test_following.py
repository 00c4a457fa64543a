"""`exec`, `doctor` and `plan` with an order, and the arrays that Megatron-DeepSpeed gets."""

import hashlib
import shlex

import numpy as np
import pytest

from ordering import Mill
from staging import after, require_cache_hit
from support import tokenmill, write_config
from tokenmill.base.errors import TokenmillError
from tokenmill.formats.indexed import Indexed

MIX = {"a": 0.7, "b": 0.3}
PHASES = [(40, MIX), (40, MIX, 16, "best-fit"), (8, MIX, 64)]
FLAGS = "--seq-length 16 --global-batch-size 4 --eval-iters 0 --eval-interval 9 --train-samples 80"
MASKED = f"{FLAGS} --eod-mask-loss"
FIM = " ".join(f"--fim-{role}-token w1" for role in ("prefix", "middle", "suffix", "pad", "eod"))


def trainers(args=MASKED, kind="megatron-core"):
    return {"gpt": {"kind": kind, "args": args}}


@pytest.fixture(scope="module")
def mill(tmp_path_factory):
    mill = Mill(tmp_path_factory.mktemp("following"))
    mill(PHASES, trainers=trainers())
    return mill


def execute(bundle, folder, flags, status=0):
    words = "exec", bundle, "--scratch", folder / "disk", "--", "echo", *flags.split()
    return tokenmill(*words, status=status)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{MASKED} --phase-transition-iterations 5", "the order has its phases in it"),
        (f"{MASKED} --dataloader-type cyclic", "Use --dataloader-type single"),
        (f"{MASKED} --seq-length 32", "Use --seq-length 16, 64"),
        (f"{MASKED} --seq-length 64", "counts from the start of the whole run"),
        (f"{MASKED} --train-samples 92", "Use --train-samples 88, or give the last phase 256 more"),
        (f"{MASKED} --dataloader-defer-npy-index-mmap", "miscounts"),
        (f"{MASKED} --decrease-batch-size-if-needed", "depend on the GPUs"),
        (f"{MASKED} --global-batch-size 3 --train-samples 87", "a batch size that divides 80"),
        (f"{MASKED} --fim-data {FIM}", "would rewrite that padding"),
        (f"{MASKED} --seq-length 64 --train-samples 88 --fim-data", "or remove --fim-data"),
        (FLAGS, "Add --eod-mask-loss"),
        ("", "Add --eod-mask-loss"),
    ],
)
def test_exec_refuses_flags_that_break_the_order(mill, tmp_path, flags, message):
    done = execute(mill.bundle, tmp_path, flags, status=2)
    assert message in done.stderr and not done.stdout


def test_the_config_is_refused_likewise(tmp_path):
    with pytest.raises(TokenmillError, match=r"trainers\.gpt: the phase phase-2 pads"):
        Mill(tmp_path)(PHASES, trainers=trainers(FLAGS))
    uneven = trainers(f"{MASKED} --global-batch-size 3 --train-samples 87")
    with pytest.raises(TokenmillError, match="Give the phase before it 16 more tokens"):
        Mill(tmp_path)(PHASES, trainers=uneven)


def test_exec_says_where_a_length_ends_and_doctor_follows(mill, tmp_path):
    done = execute(mill.bundle, tmp_path, f"{MASKED} --train-samples 88 --rampup-batch-size 2 2 7")
    assert "stop at sample 80, as with --exit-interval 22" in done.stderr
    require_cache_hit(flags := shlex.split(done.stdout))
    doctor = "doctor", "--trainer", "megatron-core", "--"
    assert "random_seed" in tokenmill(*doctor, *flags, "--seed", 1, status=1).stdout
    flags.remove(str(after(flags, "--train-data-path")))
    assert "must be read whole and alone" in tokenmill(*doctor, *flags, status=2).stderr


def test_plan_shows_the_timeline(mill):
    write_config(mill.folder, mill.config(PHASES, trainers=trainers()))
    lines = [line.split() for line in tokenmill("plan", cwd=mill.folder).stdout.splitlines()]
    row = next(line for line in lines if line[:1] == ["phase-2"])
    assert row[1:7] == ["40-79", "11-20", "16", "best-fit", "a", "70.0%"]
    assert float(row[7].strip("~")) == pytest.approx(80 * 16 * 0.7 / 6300, abs=0.01)


@pytest.mark.parametrize("part_size", [1000, "1GB"], ids=["a blend", "one segment"])
def test_deepspeeds_arrays_lead_to_the_rows(tmp_path, part_size):
    """Megatron-DeepSpeed does not install here, so this reads its arrays the way that it does."""
    mill, settings = Mill(tmp_path), trainers(FLAGS, "megatron-deepspeed")
    order = {"drop": [{"samples": [5, 9]}]}
    rows = mill([(84, MIX)], order=order, sample={"part_size": part_size}, trainers=settings)
    flags = shlex.split(execute(mill.bundle, tmp_path, FLAGS).stdout)
    require_cache_hit(flags, "megatron-deepspeed")
    cache = after(flags, "--data-cache-path")
    texts = [path.read_text() for path in cache.glob("*.dsc")]

    def arrays(text, *names):
        return [np.load(cache / f"{hashlib.md5(text.encode()).hexdigest()}_{n}.npy") for n in names]

    def sample(text, number):
        data = Indexed(text.split("Data prefix ")[1].partition("\n")[0])
        documents, edges, shuffle = arrays(text, "doc_idx", "sample_idx", "shuffle_idx")
        (first, start), (last, stop) = edges[shuffle[number]], edges[shuffle[number] + 1]
        assert list(documents[first : last + 1]) == list(range(first, last + 1))
        return data.tokens[
            data.token_start(first) + start : data.token_start(last) + stop + 1
        ].tolist()

    if blend := next((text for text in texts if text.startswith("Blendable")), None):
        parts = sorted((text for text in texts if text != blend), key=blend.index)
        picks = list(zip(*arrays(blend, "index", "sample_index"), strict=True))
        assert f"Size: {len(picks)}\n" in blend and sample(parts[picks[-1][0]], picks[-1][1])
        assert [sample(parts[part], number) for part, number in picks[:80]] == rows
    else:
        assert part_size == "1GB" and [sample(texts[0], number) for number in range(80)] == rows

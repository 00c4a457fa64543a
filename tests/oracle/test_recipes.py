"""The recipes of docs/order.md, against the newest megatron-core's scheduler and training loop."""

import json
import re
from subprocess import PIPE

import pytest

from ordering import Mill, require_no_replay_or_skip, served
from staging import started
from support import ORACLE_PYTHON, ROOT
from tokenmill.base.errors import UsageError
from tokenmill.trainers.megatron.command.releases import NEWEST
from training import FLAGS, MIX, Training, execute, pasted_order

pytestmark = pytest.mark.releases
TRAINERS = {"gpt": {"kind": "megatron-core", "version": f"0.{NEWEST}", "args": FLAGS}}
SAMPLES = "--train-samples 200"


def documented_flag(heading):
    section = (ROOT / "docs/order.md").read_text().split(f"## {heading}")[1].split("\n## ")[0]
    return re.search(r"--[\w-]+-scheduler", section)[0]


@pytest.fixture(scope="module")
def megatron():
    words = ROOT / "tests/oracle/mcore_training.py", ROOT / f".venv-releases/0.{NEWEST}"
    with started(ORACLE_PYTHON, *words, stdin=PIPE, stdout=PIPE) as process:

        def ask(**launch):
            print(json.dumps(launch), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


class Run:
    def __init__(self, folder, megatron):
        self.mill, self.training, self.megatron = Mill(folder), Training(folder / "ckpt"), megatron
        self.read, self.checkpoint = [], None
        self.prepare([(200, MIX)])

    def prepare(self, phases, **order):
        self.rows = self.mill(phases, order=order, trainers=TRAINERS)

    def command(self, flags):
        line = f"{self.training.line().replace(SAMPLES, '')} --lr 0.1 {flags}"
        return execute(self.mill.bundle, self.training.scratch, line)[1:]

    def train(self, flags, steps=None):
        found = self.megatron(flags=self.command(flags), checkpoint=self.checkpoint, steps=steps)
        if "error" not in found:
            self.read, self.checkpoint = self.read + found["rows"], found["checkpoint"]
            self.training.save(self.checkpoint["iteration"])
        return found.get("error")

    def refusal(self, flags):
        with pytest.raises(UsageError) as refused:
            self.command(flags)
        return str(refused.value)


@pytest.fixture
def run(tmp_path, megatron):
    return Run(tmp_path, megatron)


@pytest.mark.parametrize("count", ["--train-samples {samples}", "--train-iters {iterations}"])
def test_extend_a_run_and_anneal_it(run, count, capsys):
    assert run.train(count.format(samples=200, iterations=50)) is None
    run.prepare([(300, MIX)])
    longer, flag = count.format(samples=300, iterations=75), documented_flag("Extend a run")
    assert "do not match" in run.train(longer) and f"Add {flag}" in capsys.readouterr().err
    assert run.train(f"{longer} {flag}", steps=20) is None
    run.prepare([(280, MIX), (40, {"c": 1})])
    assert run.train(f"{count.format(samples=320, iterations=80)} {flag}") is None
    assert run.read == run.rows
    require_no_replay_or_skip(run.mill, run.read)


@pytest.mark.parametrize("batch", [2, 3, 8, 20])
@pytest.mark.parametrize("count", [SAMPLES, "--train-iters {}"])
def test_a_new_batch_size_ends_where_the_order_does(run, count, batch):
    run.train(count.format(50), steps=20)
    flags = f"{count.format(200 // batch)} --global-batch-size {batch}"
    try:
        run.command(flags)
    except UsageError as refusal:
        flags += str(refusal).splitlines()[-1]
    assert run.train(flags, steps=2) is None and run.train(flags) is None
    assert run.read == run.rows[: 200 - 120 % batch]


def test_a_longer_context_after_a_new_batch_size(run, capsys):
    run.prepare([(200, MIX), (20, MIX, 64)])
    flags = "--train-samples 220"
    run.train(flags, steps=20)
    flags += " --global-batch-size 8"
    run.command(flags := flags + run.refusal(flags).splitlines()[-1])
    assert "IndexError" in run.train(f"{flags} --train-samples 400")
    stop = re.findall(r"--exit-interval \d+", flags + capsys.readouterr().err)[-1]
    assert run.train(f"{flags} {stop}") is None and len(run.read) == 200
    flags = "--train-samples 220 --global-batch-size 2"
    assert "Use --seq-length 64" in run.refusal(flags)
    assert run.train(f"{flags} --seq-length 64 {documented_flag('Anneal')}") is None
    assert run.read == run.rows


def test_step_over_a_spike_and_then_change_the_files(run):
    run.train(SAMPLES, steps=10)
    run.prepare([(220, MIX)], drop=[{"samples": [40, 60]}])
    assert run.train(SAMPLES, steps=10) is None
    run.mill.add_file("a", "new", 2000)
    run.prepare([(220, MIX)], drop=[{"samples": [40, 60]}])
    order = pasted_order(run.refusal(SAMPLES))
    run.prepare([(220, MIX)], drop=[{"samples": [40, 60]}], **order)
    assert run.train(SAMPLES) is None
    assert run.read == run.rows and max(served(run.read).values()) == 1

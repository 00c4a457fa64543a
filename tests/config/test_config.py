"""Mistakes in a config are refused with their key and a remedy, before any job."""

import re

import jsonschema
import msgspec
import pytest
import yaml

from support import ROOT, make_texts, prepare, tokenmill, write_jsonl
from tokenmill.base.errors import UsageError
from tokenmill.config import model as settings
from tokenmill.config.load import config_schema, load_config

BASE = "name: t\ntokenizer: {source: t.model}\nsources: {a: {files: a}}\n"
GPT = "trainers: {g: {kind: megatron-core, args: --seq-length 8 --global-batch-size 2 %s}}"
MISTAKES = {
    "sampel: {}": "sampel is not a setting. Did you mean 'sample'?",
    "sample: {holdout: {vaild: 0.1}}": "holdout.vaild is not a setting. Did you mean 'valid'?",
    "dedup: near": "dedup is not a setting. It belongs under `sample`.",
    "sample: {dedup: fuzzy}": "Use one of: false, near, true.",
    "sample: {holdout: {valid: 5%}}": "holdout.valid: write 5% as a fraction",
    "sample: {seed: 2019-04-20}": "YAML reads 2019-04-20 as a date, and not as text. Quote it.",
    "publish: {scratch: }": "publish.scratch is empty",
    "name: u": "line 4: the key 'name' is on line 1 already",
    "sample: {seed: [}": "line 4: invalid YAML",
    "sample: {seed: x}": "sample.seed: expected `int`",
    "sample: {tokens: lots}": "sample.tokens: 'lots' is not an amount",
    "sample: {tokens: auto}": "`auto` needs a trainer",
    "sample: {holdout: {valid: 0.6, test: 0.4}}": "leaves nothing to train on",
    "sample: {decontaminate: {files: a, encoding: hex}}": "the encoding 'hex' is unknown",
    "sample: {decontaminate: {files: a, where: {lang: [en, no]}}}": "line 4: YAML reads no as",
    "sample: {seed: 2024-13-01}": "invalid YAML (month must be in 1..12",
    "sample: {holdout: 0.1}": "sample.holdout takes settings, such as {valid: ...}",
    "trainers: {g: {kind: megatron-core, args: '--seed 1 # --seed 2'}}": "args holds a # comment",
    "shards: {size: 0}": "shards.size: expected `int` >= 1",
    "publish: {nodes: all}": "publish: it needs `scratch`",
    "publish: {scratch: s, nodes: 'a;rm b'}": "publish.nodes: 'a;rm b' is not a list of nodes",
    "trainers: {g: {kind: megatron-cor}}": "Did you mean 'megatron-core'?",
    "trainers: {g: {kind: megatron-core, version: 0.10}}": "version reads as the number 0.1",
    "trainers: {../g: {kind: cepe}}": "'../g' cannot name a folder",
    "trainers: {g: {kind: megatron-core-bert}}": "needs `tokenizer.unit: sentence`",
    "trainers: {g: {kind: cepe, counts: {test: 5}}}": "Set `sample.holdout.test`",
    GPT % "": "trainers.g: the trainer's flags need --train-iters or --train-samples",
    GPT % "--train-iters $ITERS": "--train-iters $ITERS holds an unexpanded $",
}


def load(folder, text, overlay=None):
    (folder / "c.yaml").write_text(text)
    return load_config([folder / "c.yaml"], overlay or {})


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_with_its_file(tmp_path, mistake):
    with pytest.raises(UsageError, match=rf"c\.yaml.*{re.escape(MISTAKES[mistake])}"):
        load(tmp_path, BASE + mistake)


@pytest.mark.parametrize(
    ("overlay", "message"),
    [
        ({"sources": {"b": {"files": "b", "weight": 1}}}, "sources.a: other sources have a weight"),
        ({"sources": {"a": {"preset": "c4/en"}}}, "exactly one of files, preset"),
        (
            {"sources": {n: {"files": n, "weight": 1} for n in "ab"}, "export": {"flat": True}},
            "cut on disk",
        ),
    ],
)
def test_a_mix_is_never_rebalanced_unasked(tmp_path, overlay, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, BASE, overlay)


def test_amounts_are_read_as_people_write_them(tmp_path):
    text = BASE + "shards: {size: 1.5 GiB}\n"
    text += "sample: {tokens: 2.5B, min_tokens: 1_000, max_tokens: 1e6}"
    config = load(tmp_path, text, {"sample": {"seed": "7", "dedup": "true"}})
    assert config.shards.size == 3 << 29
    assert msgspec.structs.astuple(config.sample)[:2] == (7, 2_500_000_000)
    assert (config.sample.min_tokens, config.sample.max_tokens, config.sample.dedup) == (
        1000,
        10**6,
        True,
    )


@pytest.fixture
def with_args(tmp_path, model):
    def run(args):
        write_jsonl(tmp_path / "a.jsonl", make_texts(50))
        counts = "--seq-length 8 --global-batch-size 2 --train-iters 5 --eval-interval 9 --lr $LR"
        trainers = {"g": {"kind": "megatron-core", "version": "0.16", "args": f"{counts} {args}"}}
        return prepare(
            tmp_path,
            {
                "tokenizer": {"source": model},
                "sources": {"a": {"files": "a.jsonl"}},
                "trainers": trainers,
            },
        )

    return run


def test_data_flags_in_args_are_replaced_with_a_notice(with_args, model):
    summary = with_args(
        "--data-path $DATA --split 1,0,0 --tokenizer-type "
        f"Llama2Tokenizer --tokenizer-model {model}"
    )
    assert summary["notices"] == [
        "trainers.g: --data-path, --split will be replaced: `sample` owns splits and weights"
    ]


def test_a_trainers_tokenizer_must_be_the_datas(with_args, tmp_path):
    (tmp_path / "vocab.txt").write_text("[UNK]\nword\n")
    with pytest.raises(UsageError, match=r"vocab\.txt differs from the data's"):
        with_args("--tokenizer-type BertWordPieceCase --vocab-file vocab.txt")
    with pytest.raises(UsageError, match="Make it 999"):
        with_args("--tokenizer-type NullTokenizer --vocab-size 900")
    (said,) = with_args("--tokenizer-type NullTokenizer --vocab-size 1000")["notices"]
    assert "documents end in id 2 (</s>), but the `eod`" in said


def test_the_schema_has_not_drifted_from_the_model():
    assert (ROOT / "workflow/schemas/config.schema.yaml").read_text() == config_schema()


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.stem)
def test_each_recipe_loads_and_fits_the_schema(recipe):
    written = yaml.safe_load(recipe.read_text())
    jsonschema.validate(written, yaml.safe_load(config_schema()))
    assert load_config([recipe], {}).name == written["name"]


def test_every_setting_is_documented():
    manual = (ROOT / "docs/config.md").read_text()
    sections = [*settings.Section.__subclasses__(), *settings.Reading.__subclasses__()]
    keys = {key for section in sections for key in section.__struct_encode_fields__}
    assert {key for key in keys if not re.search(rf"[`.]{key}[`.]", manual)} == set()


def test_null_on_the_command_line_unsets_a_key(tmp_path):
    overlay = {"sample": {"tokens": "null"}}
    assert load(tmp_path, BASE + "sample: {tokens: 5}", overlay).sample.tokens is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--configfile", "nope.yaml"), "nope.yaml does not exist"),
        (("--configfile", "bad.yaml"), "bad.yaml, line 1: invalid YAML"),
        (("--config", "seed"), "--config takes KEY=VALUE"),
        (("--config", "sample.seed=1"), "such as 'sample={seed: 1}'"),
    ],
)
def test_run_explains_what_snakemake_would_answer_with_a_traceback(tmp_path, words, message):
    (tmp_path / "bad.yaml").write_text("a: [}")
    assert message in tokenmill("run", *words, cwd=tmp_path, status=2).stderr

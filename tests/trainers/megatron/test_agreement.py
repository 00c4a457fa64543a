"""A trainer's own tokenizer and validation flags are held against the data."""

import shlex

import pytest

from staging import FLAGS, make_bundle, require_cache_hit, small_config
from support import make_texts, tokenmill, write_config, write_jsonl
from tokenmill.base.errors import UsageError
from tokenmill.config.load import parse_config
from tokenmill.steps.planning import plan_run
from vocabularies import write_gpt2_files

GPT2_FILES = "--vocab-file gpt2/vocab.json --merge-file gpt2/merges.txt"


@pytest.fixture
def eos(tmp_path, monkeypatch):
    """The last id of the tokenizer in gpt2/."""
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", make_texts(200, ord(name)))
    return write_gpt2_files(tmp_path / "gpt2")


def notices(source, flags, **trainer):
    config = small_config(str(source), [*FLAGS, *shlex.split(flags)])
    config["trainers"]["gpt"] |= trainer
    return " ".join(plan_run(parse_config(config)).plan.notices)


@pytest.mark.parametrize(("version", "more"), [("0.16", 0), ("0.17", 0), ("0.18", 1)])
def test_null_tokenizer_has_the_size_and_eod_of_its_release(eos, version, more):
    def null(size, flags=""):
        return notices(
            "gpt2", f"--tokenizer-type NullTokenizer --vocab-size {size} {flags}", version=version
        )

    assert "eod" not in null(eos + more, "--eod-mask-loss")
    with pytest.raises(UsageError, match=f"Make it {eos + more}"):
        null(eos + more - 1)
    assert f"is {eos + 1}. That is harmless only without" in null(eos + more + 1)
    for flag in "--eod-mask-loss", "--reset-position-ids", "--reset-attention-mask":
        with pytest.raises(UsageError, match=f"so {flag} would find none"):
            null(eos + more + 1, flag)


@pytest.mark.parametrize("kind", ["megatron-core", "megatron-deepspeed"])
def test_an_omitted_type_is_gpt2s_and_is_compared(eos, model, kind):
    assert "eod" not in notices("gpt2", f"{GPT2_FILES} --eod-mask-loss", kind=kind)
    with pytest.raises(UsageError, match="differs from the data's"):
        notices(model, GPT2_FILES, kind=kind)


@pytest.mark.parametrize(("data", "theirs"), [("uncased", "cased"), ("cased", "uncased")])
def test_a_vocabulary_of_another_case_is_refused(eos, tmp_path, data, theirs):
    for name, words in ("uncased", "a b"), ("cased", "A a b"):
        (tmp_path / f"{name}.txt").write_text("\n".join(["[UNK]", "[SEP]", *words.split()]))
    with pytest.raises(UsageError, match="differs from the data's"):
        notices(f"{data}.txt", f"--tokenizer-type BertWordPieceCase --vocab-file {theirs}.txt")
    wrong, right = ("LowerCase", "Case") if data == "cased" else ("Case", "LowerCase")
    with pytest.raises(UsageError, match=f"Use --tokenizer-type BertWordPiece{right}"):
        notices(f"{data}.txt", f"--tokenizer-type BertWordPiece{wrong} --vocab-file {data}.txt")


@pytest.mark.parametrize(
    ("version", "kind"), [("0.14", "GPT2BPETokenizer"), ("0.15", "HuggingFaceTokenizer")]
)
def test_supplied_flags_never_need_the_hub(eos, tmp_path, version, kind):
    trainer = {"kind": "megatron-core", "version": version, "args": shlex.join(FLAGS)}
    bundle = make_bundle(tmp_path, "gpt2", trainers={"gpt": trainer})
    assert f"--tokenizer-type {kind} " in tokenmill("stage", bundle, "--scratch", "s").stdout


def test_validation_without_a_holdout_is_announced_and_a_split_refused(eos, tmp_path):
    write_config(tmp_path, small_config("gpt2", sample={}))
    done = tokenmill("plan")
    assert "Set `sample.holdout: {valid: 0.01}`" in done.stderr
    assert "12 valid" not in done.stdout
    write_config(tmp_path, small_config("gpt2", [*FLAGS, "--split", "98,2,0"], sample={}))
    assert "Set `sample.holdout: {valid: 0.02}`, or remove" in tokenmill("plan", status=2).stderr
    write_config(tmp_path, small_config("gpt2", [*FLAGS, "--split", "99,1,0"]))
    assert "12 valid" in tokenmill("plan").stdout


@pytest.mark.parametrize("planned", [True, False])
def test_validation_sets_have_no_weights_and_are_one_a_source_if_planned(eos, tmp_path, planned):
    apart = ["--multiple-validation-sets", "--full-validation"]
    sample = {"holdout": {"valid": 0.2}, "part_size": 12_000}
    bundle = make_bundle(
        tmp_path, "gpt2", flags=FLAGS + apart * planned, sample=sample, shards={"size": 10_000}
    )
    done = tokenmill("exec", bundle, "--scratch", "s", "--", "echo", *FLAGS, *apart)
    words = done.stdout.split()
    paths = words[words.index("--valid-data-path") + 1 :]
    paths = paths[: next((n for n, word in enumerate(paths) if word.startswith("--")), None)]
    assert all(path.startswith("/") for path in paths)
    assert len(paths) == 2 if planned else f"makes {len(paths)} sets of these 2" in done.stderr
    require_cache_hit(words)


def test_a_tokenizer_that_lacks_an_added_token_of_the_data_is_refused(eos, tmp_path):
    (tmp_path / "gpt2/added_tokens.json").write_text(f'{{"<new>": {eos + 1}}}')
    with pytest.raises(UsageError, match="is None there and '<new>' here"):
        notices("gpt2", GPT2_FILES)

"""A small run, and the things that can happen to it between two starts."""

import os
import shutil

from staging import FLAGS, small_config
from support import make_texts, write_config, write_jsonl


def start(folder, model):
    """Write the inputs and the config, and return the config."""
    write_jsonl(folder / "a/0.jsonl", make_texts(120, 0))
    write_jsonl(folder / "b/0.jsonl", make_texts(120, 1))
    write_jsonl(folder / "eval.jsonl", make_texts(2, 0))
    tokenizer = {"source": model, "engine": "reference"}
    config = small_config(model, tokenizer=tokenizer, sources={n: {"files": n} for n in "ab"})
    config["sample"]["max_epochs"] = 9
    write_config(folder, config)
    return config


def _any(folder, pattern, generator):
    found = sorted(path for path in folder.glob(f"results/{pattern}") if not path.is_dir())
    return generator.sample(found, min(1, len(found)))


def _deletes(pattern):
    def delete(folder, config, generator):
        for path in _any(folder, pattern, generator):
            path.unlink()

    return delete


def _overwrites(pattern):
    def overwrite(folder, config, generator):
        for path in _any(folder, pattern, generator):
            path.write_bytes(b"{" * path.stat().st_size)

    return overwrite


def _redates(folder, config, generator):
    shift = generator.choice([-3600, 3600])
    for path in folder.glob("results/t/steps/**/*.json"):
        os.utime(path, (0, path.stat().st_mtime + shift))


def _sets(section, key, *values):
    def change(folder, config, generator):
        place = config
        for name in section.split("."):
            place = place.setdefault(name, {})
        place[key] = generator.choice([value for value in values if value != place.get(key)])
        write_config(folder, config)

    return change


def _writes(name):
    def write(folder, config, generator):
        write_jsonl(folder / name, make_texts(120, generator.randrange(2, 10**6)))

    return write


def _adds_a_blank_record(folder, config, generator):
    with (folder / "a/0.jsonl").open("a") as file:
        file.write('{"text": ""}\n')


CHANGES = {
    "delete a shard": _deletes("_shards/*/*/*.npy"),
    "delete a sidecar": _deletes("_shards/*/*/*.parquet"),
    "delete a receipt": _deletes("_shards/*/*/*.json"),
    "delete a record": _deletes("t/steps/**/[!.]*.json"),
    "delete a prefix": _deletes("t/sample/*/*.bin"),
    "delete the fates": _deletes("t/sample/fates.npy"),
    "delete an array": _deletes("t/index/*/caches/*"),
    "delete from the bundle": _deletes("t/bundle/data/*/*"),
    "delete the summary": _deletes("t/summary.json"),
    "delete the report": _deletes("t/report.html"),
    "delete the link": lambda folder, *_: (folder / "results/t/bundle").unlink(missing_ok=True),
    "delete .snakemake": lambda folder, *_: shutil.rmtree(
        folder / ".snakemake", ignore_errors=True
    ),
    "garble a record": _overwrites("t/steps/**/[!.]*.json"),
    "garble a prefix": _overwrites("t/sample/*/*.idx"),
    "garble an array": _overwrites("t/index/*/caches/*"),
    "redate the records": _redates,
    "touch an input": lambda folder, *_: (folder / "a/0.jsonl").touch(),
    "edit an input": _writes("b/0.jsonl"),
    "add an input": _writes("a/1.jsonl"),
    "add a blank record": _adds_a_blank_record,
    "edit the benchmark": _writes("eval.jsonl"),
    "seed": _sets("sample", "seed", 1, 2),
    "budget": _sets("sample", "tokens", 3000, "auto", None),
    "dedup": _sets("sample", "dedup", True, False, "near"),
    "keep": _sets("sources.a", "keep", {"tokens": {"min": 30}}, {"text": {"min": "C"}}),
    "fields": _sets("sources.b", "fields", ["text"], []),
    "delete an attribute": _deletes("_shards/*/*/*.attribute*"),
    "decontaminate": _sets("sample", "decontaminate", {"files": "eval.jsonl"}, None),
    "chunk size": _sets("check", "chunk_size", 16, 32),
    "flat": _sets("export", "flat", True, False),
    "bos": _sets("tokenizer", "bos", True, False),
    "flags": _sets("trainers.gpt", "args", *(" ".join([*FLAGS, "--seed", s]) for s in "12")),
}

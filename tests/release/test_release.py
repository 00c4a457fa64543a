"""What released commits stored must keep working. record_release.py made the archives."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

import tokenmill as package
from ordering import read_rows
from staging import FLAGS, contents, identities, require_cache_hit
from support import oracle, read_summary, run, snakemake, tokenmill

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.gz"))


def unpacked(archive, folder):
    run("tar", "--no-same-owner", "-xf", archive, "-C", folder)
    next(folder.glob("scratch/*")).rename(folder / f"scratch/tokenmill-{os.getuid()}")
    return folder


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def released(request, tmp_path):
    """A working directory with two finished runs, gpt and bert, and a staged copy of gpt."""
    return unpacked(request.param, tmp_path)


@pytest.fixture
def ordered(tmp_path):
    """The run `order` has attributes, near-duplicates, and a bundle that continues another."""
    return unpacked(Path(__file__).with_name("e90833e.tar.gz"), tmp_path)


def prepare(folder, name):
    return snakemake(folder, "prepare", "--configfile", folder / f"{name}.yaml")


def stage(folder, trainer, *words):
    words = ("--scratch", "scratch", "--for", trainer, *words)
    return shlex.split(tokenmill("stage", "results/gpt/bundle", *words, cwd=folder).stdout)


def require_same_traces(folder):
    for name, which in ("gpt", ["--for", "core"]), ("bert", []):
        words = ("--iteration", 3, "--json", "--configfile", f"{name}.yaml", *which)
        found = json.loads(tokenmill("trace", *words, cwd=folder).stdout)
        recorded = json.loads((folder / f"{name}-trace.json").read_text())
        for new, old in zip(found["samples"], recorded["samples"], strict=True):
            pairs = zip(new["documents"], old["documents"], strict=True)
            assert all(now.items() >= then.items() for now, then in pairs)


@pytest.mark.slow
def test_nothing_is_tokenized_or_fetched_again_and_the_bundle_stays(released):
    shards, bundle = identities(released / "results/_shards"), released / "results/gpt/bundle"
    before = bundle.resolve(), contents(bundle)
    shutil.rmtree(released / "downloads")
    output = prepare(released, "gpt").output
    assert "tokenize_shard" not in output and "download_files" not in output
    assert identities(released / "results/_shards") == shards
    assert (bundle.resolve(), contents(bundle)) == before
    require_same_traces(released)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt", "bert"])
def test_a_fresh_run_gives_the_same_shard_paths_and_bytes(released, name):
    def stored(results):
        summary = json.loads((results / name / "summary.json").read_text())
        shards = [path for source in summary["sources"].values() for path in source["shards"]]
        data = {path: (results / path.removeprefix("results/")).read_bytes() for path in shards}
        return data, contents(results / name / "bundle")

    (released / "results").rename(released / "old")
    prepare(released, name)
    assert stored(released / "results") == stored(released / "old")


def test_the_old_bundle_stages_opens_traces_and_hits_its_cache(released):
    (copy,) = (path.parent for path in released.glob("scratch/*/data-*/flat"))
    before = identities(copy)
    require_cache_hit([*stage(released, "core"), *FLAGS])
    require_cache_hit([*stage(released, "deepspeed"), *FLAGS], "megatron-deepspeed")
    assert Path(stage(released, "cepe")[1], "local/index.json").exists()
    assert identities(copy) == before

    splits = read_summary(released, "gpt")["splits"]
    for place in copy, released / "results/gpt/bundle":
        for split, sources in splits.items():
            tokens = sum(source["tokens"] for source in sources.values())
            assert sum(map(len, package.open(place, split))) == tokens
    require_same_traces(released)


def test_gc_removes_nothing_that_the_old_runs_need(released):
    # The run `order` was made twice, and what is left of its first working files may go.
    spare = [released / "results/order" / name for name in ("sample", "plans")]
    before = {path for path in identities(released) if not set(spare) & set(path.parents)}
    tokenmill("gc", "--configfile", "bert.yaml", cwd=released)
    tokenmill("gc", "--scratch", "scratch", cwd=released)
    assert identities(released).keys() >= before


def stored_order(bundle):
    return read_rows(bundle), [ids.tolist() for ids in package.open(bundle, "valid")]


def test_an_old_order_checks_stages_and_traces(ordered):
    bundles = list(ordered.glob("results/order/bundles/*"))
    (copy,) = (path.parent for path in ordered.glob("scratch/*/data-*/order.json"))
    before = identities(copy)
    tokenmill("check", *bundles, copy)
    flags = tokenmill("stage", "results/order/bundle", "--scratch", "scratch", cwd=ordered).stdout
    require_cache_hit([*shlex.split(flags), *FLAGS])
    assert len(bundles) == 2 and identities(copy) == before and len(package.rows(copy)) == 84
    words = "--iteration=9-12", "--json", "--bundle=results/order/bundle"
    traced = json.loads(tokenmill("trace", *words, cwd=ordered).stdout)
    assert traced == json.loads((ordered / "order-trace.json").read_text())


@pytest.mark.slow
def test_an_old_continued_order_keeps_its_shards_fields_and_rows(ordered):
    shards, bundle = identities(ordered / "results/_shards"), ordered / "results/order/bundle"
    before = stored_order(bundle)
    assert "tokenize_shard" not in prepare(ordered, "order").output
    # Signatures and the filters' counts are made anew, and listed beside the older ones.
    kept = {
        path: each for path, each in shards.items() if not path.name.endswith("attributes.json")
    }
    assert identities(ordered / "results/_shards").items() >= kept.items()
    assert stored_order(bundle) == before


@pytest.mark.slow
def test_a_fresh_curated_order_has_every_byte_of_the_old_one(ordered):
    config = json.loads((ordered / "order.yaml").read_text())
    old = ordered / config["order"]["continue_from"]["bundle"]
    before = contents(old)
    shutil.rmtree(ordered / "results")
    (ordered / "data/web/b.jsonl").unlink()
    prepare(ordered, "first")
    assert contents(old).items() >= before.items()


@pytest.mark.oracle
def test_megatron_hits_the_old_bundles_cache(released):
    found = oracle("mcore", *stage(released, "core"), *FLAGS, "--as-rank", 1)
    assert found["cache_hit"] and found["written"] == []

"""Jobs under `--profile slurm`: the demo, each way that a job can die, and a killed head."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from support import ROOT, make_texts, oracle, read_shard, run, write_config
from tokenmill.steps.slices import SLICED_FROM

pytestmark = pytest.mark.cluster
SNAKEMAKE = ("snakemake", "--profile", "slurm")
OWN_JOBS = ("--set-threads", "tokenize_shard=1")  # Such small shards would otherwise share a job.


def test_the_demo_gives_every_node_a_cache_that_megatron_hits(cluster):
    """The run is an ordinary user's."""
    cluster.open_to_all(Path(sys.base_prefix), ROOT)
    run("chown", "-R", "nobody", cluster.folder, *map(cluster.disk, cluster.nodes))
    user = ("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups")
    env = cluster.env | {
        "HOME": str(cluster.folder),
        "USER": "nobody",
        "LOGNAME": "nobody",
        "XDG_CACHE_HOME": str(cluster.folder / ".cache"),
    }
    output = cluster.run(*user, *SNAKEMAKE, env=env).stdout
    assert {job["UserId"].partition("(")[0] for job in cluster.jobs()} == {"nobody"}
    assert " on n1, n2, n3\n" in output
    assert (
        cluster.states("") == ["COMPLETED"] * 4
    )  # One does every step, and one goes to each node.
    flags = shlex.split(re.search(r"Flags for gpt:\n(.*)", output)[1])
    demo = yaml.safe_load((cluster.folder / "config/config.yaml").read_text())
    flags += shlex.split(demo["trainers"]["gpt"]["args"])

    shutil.rmtree(cluster.folder / "results")
    assert not list(cluster.disk("login").iterdir())
    read = [
        oracle("mcore", *flags, "--as-rank", 1, prefix=cluster.prefix(n)) for n in cluster.nodes
    ]
    for report in read:
        assert report["cache_hit"] and report["written"] == []
        assert all(report["splits"][split]["len"] for split in ("train", "valid", "test"))
        assert report["splits"] == read[0]["splits"]


def test_a_dead_job_is_retried_and_a_bad_file_fails_alone(cluster, configure, encode):
    names = ("crashed", "cancelled", "hungry", "broken")
    configure(names)
    broken = cluster.folder / "data/broken.jsonl"
    whole = broken.read_bytes()
    broken.write_bytes(whole + b'{"text": "cut sho')
    cluster.arm("crashed.hold", "cancelled.hold", "hungry.hog")
    head = cluster.start(*SNAKEMAKE, "tokenize", *OWN_JOBS)

    cluster.run("scancel", cluster.held("cancelled", head)["job"])
    doomed = cluster.held("crashed", head)
    # The others end first, so that the crash costs none of them an attempt.
    ends = {
        "cancelled": ["CANCELLED", "COMPLETED"],
        "hungry": ["FAILED", "COMPLETED"],
        "broken": ["FAILED"],
    }
    for name in ends:
        cluster.until(
            lambda name=name: cluster.states(name)[-len(ends[name]) :] == ends[name], head
        )
    assert [job["MinMemoryNode"] for job in cluster.jobs("hungry")] == ["1500M", "3000M"]
    assert [job["TimeLimit"] for job in cluster.jobs("hungry")] == ["00:11:00", "00:22:00"]
    assert cluster.status("shards")["crashed"]["state"] == "running"
    cluster.control("crash", doomed["node"])
    assert list(cluster.folder.glob("results/**/*crashed*.part"))

    output = cluster.finish(head, status=1)
    assert cluster.states("crashed") == ["NODE_FAIL", "COMPLETED"]
    assert cluster.states("broken") == ["FAILED"]
    for cause in "was cancelled", "ran out of memory", "lost its node":
        assert re.search(rf"error: SLURM job \d+ {cause}", output)
    shards = cluster.status("shards")
    assert [shards[name]["state"] for name in names] == ["done", "done", "done", "failed"]
    assert "data/broken.jsonl: it is truncated" in shards["broken"]["cause"]

    broken.write_bytes(whole)
    before = len(cluster.jobs())
    cluster.run(*shlex.split(shards["broken"]["rerun"]))
    assert ["broken" in job["Comment"] for job in cluster.jobs()[before:]] == [True]
    assert not list(cluster.folder.glob("results/**/*.part"))
    for seed, name in enumerate(names):
        expected = list(map(encode, make_texts(400, seed)))
        assert read_shard(cluster.folder / shards[name]["name"]) == expected


@pytest.mark.parametrize("rule", ["tokenize_shards", "run_steps"])
def test_a_shared_job_that_is_killed_redoes_only_its_unfinished_shards(
    cluster, configure, encode, rule
):
    names = ("a", "b", "held", "x", "y", "z")
    config = configure(names) | {"shards": {"max_jobs": 2}}
    write_config(cluster.folder, config | {"pathvars": {"unused": "y" * SLICED_FROM}})
    (cluster.folder / "data/y.jsonl").write_text('{"text": "cut' + " sho" * 25_000)
    cluster.arm("held.hold")
    head = cluster.start(*SNAKEMAKE, "tokenize", *(OWN_JOBS if rule != "run_steps" else ()))
    job = cluster.held("held", head)["job"]
    assert cluster.status("shards")["held"]["cause"] == f"SLURM job {job} is running"
    finished = {path: path.stat().st_mtime_ns for path in cluster.folder.glob("logs/**/[ab]-*")}
    cluster.run("scancel", job)

    assert "data/y.jsonl: it is truncated" in cluster.finish(head, status=1)
    ending = "FAILED" if rule == "run_steps" else "COMPLETED"  # Only that one has the bad file.
    assert cluster.states(f"{rule}_wildcards_000") == ["CANCELLED", ending]
    assert [path.stat().st_mtime_ns for path in finished] == list(finished.values()) and len(
        finished
    ) == 2
    shards = cluster.status("shards")
    assert shards.pop("y")["state"] == "failed"
    for name, shard in shards.items():
        expected = list(map(encode, make_texts(400, names.index(name))))
        assert read_shard(cluster.folder / shard["name"]) == expected


def test_a_new_head_ends_the_jobs_of_a_killed_one(cluster, configure, encode):
    configure(("stuck",))
    cluster.arm("stuck.hold")
    # SLURM knows these jobs under the folder that the command was typed in, not the run's.
    command = ("tokenmill", "run", "tokenize", "--profile", "slurm", "--directory", cluster.folder)
    other = ("--job-name=tokenmill_00000000-0000-0000-0000-000000000000", "--comment=other")
    cluster.run("sbatch", *other, "--wrap=sleep infinity")
    head = cluster.start(*command, cwd=cluster.faults)
    left = cluster.held("stuck", head)
    cluster.run("kill", "-9", head.inner.read_text().strip())
    head.wait()
    assert cluster.status("shards")["stuck"]["cause"] == f"SLURM job {left['job']} is running"

    output = cluster.run(*command, cwd=cluster.faults).output
    assert f"left by an interrupted run here: {left['job']}\n" in output
    assert cluster.states("stuck") == ["CANCELLED", "COMPLETED"]
    assert cluster.states("other") == ["RUNNING"]
    shard = cluster.folder / cluster.status("shards")["stuck"]["name"]
    assert read_shard(shard) == list(map(encode, make_texts(400)))


def test_account_partition_and_qos_are_one_edit_each_and_preemption_is_retried(cluster, configure):
    configure(("meek",))
    with Path(cluster.home, "etc/slurm.conf").open("a") as conf:
        conf.write(
            "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n"
            "PartitionName=cpu Nodes=n2 MaxTime=9 PriorityTier=1\n"
            "PartitionName=urgent Nodes=n2 PriorityTier=2\n"
        )
    cluster.run("scontrol", "reconfigure")
    for line in "slurm_account:", "slurm_partition:", "slurm-qos:":
        cluster.edit_profile(f"# {line}", line)
    cluster.arm("meek.hold")
    head = cluster.start(*SNAKEMAKE, "tokenize", "--verbose")
    cluster.held("meek", head)
    cluster.run("sbatch", "--partition=urgent", "--exclusive", "--wrap=true")

    output = cluster.finish(head)
    assert cluster.states("meek") == ["PREEMPTED", "COMPLETED"]
    assert "--qos=normal" in output  # SLURM drops it where there is no slurmdbd
    for job in cluster.jobs("meek"):
        # A longer limit than the partition's would pend for ever.
        asked = job["Account"], job["Partition"], job["TimeLimit"]
        assert asked == ("my-account", "cpu", "00:09:00")


def test_status_gives_the_reason_when_sbatch_refuses(cluster, configure):
    configure()
    cluster.edit_profile("# slurm_partition: cpu", "slurm_partition: typo")
    cluster.run(*SNAKEMAKE, "tokenize", status=1)
    shard = cluster.status("shards")["a"]
    assert shard["state"] == "failed"
    assert "invalid partition specified: typo" in shard["cause"]


def test_find_gives_the_same_answer_from_jobs(cluster, configure):
    configure(prepared=True)
    find = "tokenmill", "find", "--text", "this is 0 7 here"
    here = cluster.run(*find).stdout
    assert "a.jsonl" in here and not cluster.jobs()
    assert cluster.run(*find, "--profile", "slurm").stdout == here
    assert set(cluster.states("")) == {"COMPLETED"}

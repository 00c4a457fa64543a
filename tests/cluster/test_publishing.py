"""Getting the bundle to nodes: pinned jobs, one allocation, and `exec` in a training job."""

import json
import re
import shlex
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from support import BIN, ORACLE_PYTHON, ROOT, run

pytestmark = pytest.mark.cluster
SNAKEMAKE = ("snakemake", "--profile", "slurm")


def bundled(cluster):
    files = cluster.folder.glob("results/t/bundle/data/train/*.bin")
    found = {file.name: file.read_bytes() for file in files}
    assert found
    return found


def may_wait(job):
    submitted, deadline = (datetime.fromisoformat(job[key]) for key in ("SubmitTime", "Deadline"))
    return deadline - submitted > timedelta(hours=1)


def node_states(cluster):
    return {node: entry["state"] for node, entry in cluster.status("nodes").items()}


def test_a_head_in_sbatch_names_a_drained_node_and_later_runs_mend_the_rest(cluster, configure):
    configure(prepared=True, nodes="n[1-3]", parallel=1)
    cluster.set_state("n3", "drain")
    output = cluster.batch("--mem=1500", f"--wrap={shlex.join(SNAKEMAKE)}", status=1)
    assert "error: n3 is not ready: the node is drained" in output
    assert [cluster.staged(node) for node in cluster.nodes] == [*[bundled(cluster)] * 2, {}]
    first, second = cluster.jobs("stage_on_node")
    assert first["EndTime"] <= second["SubmitTime"]  # `parallel`
    assert node_states(cluster) == {"n1": "done", "n2": "done", "n3": "failed"}

    cluster.set_state("n3", "resume")
    cluster.until(lambda: cluster.run("sinfo", "-h", "-n", "n3", "-o", "%T").stdout == "idle\n")
    cluster.run(*shlex.split(cluster.status("nodes")["n3"]["rerun"]))
    assert [job["NodeList"] for job in cluster.jobs("stage_on_node")[2:]] == ["n3"]
    assert set(node_states(cluster).values()) == {"done"}

    shutil.rmtree(next(cluster.disk("n1").iterdir()))  # the site's purge
    cluster.run(*SNAKEMAKE, "--config", "publish={nodes: [n1, n2], parallel: 2}")
    assert [cluster.staged(node) for node in cluster.nodes] == [bundled(cluster)] * 3
    results = [cluster.folder / f"results/t/nodes/{node}.json" for node in ("n1", "n2")]
    assert [json.loads(path.read_text())["copied"] > 0 for path in results] == [True, False]


def test_a_node_that_is_drained_or_busy_after_the_start_cannot_hang_the_run(cluster, configure):
    configure(prepared=True, wait_minutes=0.25)
    (cluster.folder / "results/t/steps/bundle.json").unlink()
    cluster.arm("bundle.hold")
    cluster.run("sbatch", "--nodelist=n2", "--exclusive", "--wrap=sleep infinity")
    head = cluster.start(*SNAKEMAKE, "--set-resources", "stage_on_node:runtime=90")
    cluster.held("bundle", head)
    cluster.set_state("n3", "drain")
    cluster.release("bundle")

    output = cluster.finish(head, status=1)
    assert "error: n3 is not ready: the node is drained" in output
    assert node_states(cluster) == {"n1": "done", "n2": "failed", "n3": "failed"}
    assert "busy past `publish.wait_minutes`" in cluster.status("nodes")["n2"]["cause"]
    assert cluster.staged("n1") == bundled(cluster)
    # Only the busy node's first attempt is submitted, with time to start.
    assert list(map(may_wait, cluster.jobs("_n2"))) == [True]
    assert cluster.jobs("_n3") == []


def test_publishing_has_its_own_site_settings_and_keeps_the_profiles(cluster, configure):
    site = {"gres": "gpu:1", "account": "vision", "qos": "short", "constraint": "a100"}
    configure(prepared=True, nodes="n1", **site)
    with Path(cluster.home, "etc/slurm.conf").open("a") as conf:
        conf.write("PartitionName=cpu Nodes=n1,n2\n")
    cluster.run("scontrol", "reconfigure")
    cluster.run("scontrol", "update", "NodeName=n1", "AvailableFeatures=a100")
    for line in "slurm_account:", "slurm_partition:", "slurm-qos:":
        cluster.edit_profile(f"# {line}", line)
    cluster.edit_profile("  runtime: 30", "  runtime: 30\n  slurm_extra: \"'--nice=7'\"")
    # These nodes have no GPU. So sbatch is wrapped, as by a site that refuses a job without one.
    sbatch = shutil.which("sbatch", path=cluster.env["PATH"])
    (wrapper := cluster.faults / "sbatch").write_text(
        '#!/bin/bash\necho "$@" >> asked\n[[ "$*" == *--gres=gpu:1* ]] || exit 1\n'
        f'exec {sbatch} "${{@/--gres=gpu:1/--no-requeue}}"\n'
    )
    wrapper.chmod(0o755)
    cluster.run(*SNAKEMAKE, env=cluster.env | {"PATH": f"{cluster.faults}:{cluster.env['PATH']}"})
    (job,) = cluster.jobs("stage_on_node")
    asked = [job[key] for key in ("Account", "Features", "Nice", "Partition", "ReqNodeList")]
    assert asked == ["vision", "a100", "7", "cpu", "n1"]
    assert re.findall(r"--qos=(\w+)", (cluster.folder / "asked").read_text()) == ["short"]


def test_the_whole_run_fits_in_one_allocation(cluster, configure):
    configure()
    shape = ("--nodes=2", "--nodelist=n2,n3", "--ntasks-per-node=2", "--mem=0")
    output = cluster.batch(*shape, "--wrap=snakemake --cores 2")
    assert " on n2, n3\n" in output
    assert len(cluster.jobs()) == 1
    assert [cluster.staged(node) for node in cluster.nodes] == [{}, *[bundled(cluster)] * 2]


def test_salloc_is_refused_and_its_remedy_keeps_to_a_small_allocation(cluster, configure):
    configure(("a", "b", "c"))
    salloc = "salloc", "--nodes=2", "--nodelist=n2,n3", "--cpus-per-task=2", "--mem=600"
    refusal = cluster.run(*salloc, "tokenmill", "run", status=2).stderr
    remedy = shlex.split(re.search("`(srun .*?)`", refusal)[1])
    assert " on n2, n3\n" in cluster.run(*salloc, *remedy, "tokenmill", "run").stdout
    for log in cluster.folder.glob("logs/tokenize/**/*.log"):
        assert re.match(r"started on n[23], .* of 600 MB", log.read_text())
    said = max(cluster.folder.glob(".snakemake/log/*")).read_text()
    assert "Provided resources: " in said and "mem_mb=400" in said


def test_a_full_scratch_is_submitted_once_and_names_its_remedy(cluster, configure):
    configure(prepared=True, nodes="n1")
    run(*cluster.prefix("n1"), "mount", "-t", "tmpfs", "-o", "size=16k", "tmpfs", cluster.scratch)
    output = cluster.run(*SNAKEMAKE, status=1).output
    assert f"On n1, run `tokenmill gc --scratch {cluster.scratch} --all`" in output
    assert cluster.states("") == ["FAILED"]


def test_scratch_of_one_job_is_refused_by_publish_and_served_by_exec(cluster, configure):
    scratch = f"{cluster.scratch}/$SLURM_JOB_ID"
    configure(prepared=True, scratch=scratch, nodes="n1")
    output = cluster.run(*SNAKEMAKE, status=2).output
    assert f"{scratch} belongs to one job" in output and "tokenmill exec" in output
    assert cluster.jobs() == []

    assert ORACLE_PYTHON.exists(), "the oracle environment is missing: run `make test-all`"
    env = cluster.env | {
        "PATH": f"{BIN}:{ORACLE_PYTHON.parent}:{cluster.env['PATH']}",
        "TOKENMILL_SCRATCH": scratch,
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    # Not the bundle's --train-iters, so each node must also build a cache for this command.
    flags = shlex.split("--seq-length 32 --global-batch-size 4 --train-iters 30 --eval-iters 1")
    flags += ["--eval-interval", "1000"]
    script = (
        ROOT / "docs/train.sbatch",
        "results/t/bundle",
        Path(__file__).with_name("trainer.py"),
    )
    cluster.batch("--nodes=3", *script, *flags, env=env)
    ranks = [json.loads((cluster.folder / f"rank-{n}.json").read_text()) for n in range(3)]
    assert sorted(rank["node"] for rank in ranks) == list(cluster.nodes)
    for rank in ranks:
        assert rank["cache"].startswith(f"{cluster.scratch}/{cluster.jobs()[-1]['JobId']}/")
        assert not rank["wrote"] and rank["splits"] == ranks[0]["splits"]
    assert ranks[0]["splits"][0]["len"] >= 30 * 4

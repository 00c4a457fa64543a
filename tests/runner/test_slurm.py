"""What the test cluster cannot show, with scripts standing in for SLURM's commands."""

import json

import pytest

from support import make_texts, snakemake, tokenmill, write_config, write_jsonl
from tokenmill.base import slurm
from tokenmill.base.errors import UsageError
from tokenmill.config.model import Publish
from tokenmill.steps.nodes import find_nodes


def test_nodes_are_sorted_by_state(answer):
    states = ["idle", "mixed-", "idle~", "allocated+", "idle*", "down*", "draining", "maint"]
    rows = [f"g{n} {state} gpu" for n, state in enumerate(states)]
    answer("sinfo", "\n".join([*rows, "g0 idle main*"]))
    nodes = find_nodes(Publish(scratch="/s", nodes="all"), True)
    assert nodes.usable == ["g0", "g1", "g2", "g3"]
    assert list(nodes.unreachable) == ["g4", "g5", "g6", "g7"]
    assert "idle and not responding" in nodes.unreachable["g4"]
    assert find_nodes(Publish(scratch="/s", nodes=["g[1-2]", "g1"]), True).names == ["g1", "g2"]
    with pytest.raises(UsageError, match="SLURM has no node g9"):
        find_nodes(Publish(scratch="/s", nodes="g[1,9]"), True)


@pytest.mark.parametrize("hostlist", ["g[1-", "g1 g2", "-g1", ""])
def test_a_malformed_hostlist_is_refused(hostlist):
    with pytest.raises(UsageError, match="not a list of nodes"):
        slurm.expand_hostlist(hostlist)


def test_partition_limits_are_those_of_the_largest_node(answer):
    rows = "a* 900 1-02:03:00 8", "a* 500 1-02:03:00 4", "b 70+ 30:00 2+", "c 8 2:00:00 1"
    answer("sinfo", "\n".join([*rows, "d 8 infinite 1"]))
    assert slurm.partition_limits() == {
        "": (900, 1563, 8),
        "a": (900, 1563, 8),
        "b": (70, 30, 2),
        "c": (8, 120, 1),
        "d": (8, None, 1),
    }


@pytest.mark.parametrize(
    ("state", "cause"), [("TIMEOUT", "`runtime`"), ("OUT_OF_MEMORY", "`mem_mb`")]
)
def test_a_limit_names_the_resource_to_raise(state, cause):
    assert cause in slurm.explain(f"SLURM-job '7' failed, SLURM status is: '{state}'. ")


def test_a_local_dry_run_and_status_work_where_slurm_is_installed_but_down(tmp_path, model, answer):
    for command in "sinfo", "squeue":
        answer(command, "", status=1)
    write_jsonl(tmp_path / "a.jsonl", make_texts(3))
    config = {"name": "t", "tokenizer": {"source": model}, "sources": {"a": {"files": "a.jsonl"}}}
    write_config(tmp_path, config | {"publish": {"scratch": "disk", "nodes": "all"}})
    assert "stage_here" in snakemake(tmp_path, "-n").output

    (tmp_path / "results").mkdir(exist_ok=True)
    (tmp_path / "results/.slurm-run").write_text("tokenmill_1")
    done = tokenmill("status", "--json", cwd=tmp_path)
    assert "squeue failed" in done.stderr
    assert json.loads(done.stdout)["shards"][0]["state"] == "missing"


def test_node_states_of_newer_releases():
    healthy = [
        "blocked",
        "idle!",
        "idle~",
        "mixed-",
        "planned",
        "allocated+",
        "powered_down",
        "mixed@",
    ]
    assert all(map(slurm.usable, healthy))
    assert not any(
        map(slurm.usable, ["drained", "down~", "idle*", "idle$", "inval", "mixed+drain", "maint"])
    )


def test_a_partition_that_is_up_and_the_default_one_come_first(answer):
    answer("sinfo", "n1 idle old* down\nn1 idle gpu up\nn2 idle gpu up\nn2 idle all* up")
    nodes = slurm.node_states(None)
    assert [nodes[name].partitions for name in ("n1", "n2")] == [["gpu", "old"], ["all", "gpu"]]

"""What tokenmill asks of SLURM itself. Submitting jobs is Snakemake's work."""

import math
import os
import re
import shutil
import subprocess
import time
from typing import NamedTuple

from tokenmill.base.errors import TokenmillError, UsageError, name_some, notice

MOST_NODES = 100_000
# A * marks a node that does not respond, and a $ one that is reserved for maintenance. The other
# marks, as in idle~ or idle!, are about saving power, reboots and plans.
OUT_OF_SERVICE = re.compile(r"(^|\+)(down|drain|fail|future|maint|unk|inval|error)|[*$]")
# A user's defaults for these commands, such as SQUEUE_STATES, would hide jobs and nodes.
COMMAND_DEFAULTS = ("SINFO_", "SQUEUE_", "SCANCEL_")
# These tell SLURM's commands how to reach the controller. The other SLURM_* describe one job.
SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
# The ways that a job can end: what shows each in a report of the job, and what to tell the user.
ENDINGS = {
    "time": (
        r"'TIMEOUT'|DUE TO TIME LIMIT",
        "ran out of time. Raise `runtime` with --set-resources",
    ),
    "memory": (
        r"'OUT_OF_MEMORY'|[Ee]xceeded (job |step )?memory|oom[-_]kill",
        "ran out of memory. Raise `mem_mb` with --set-resources",
    ),
    "node": (r"'(NODE|BOOT)_FAIL'", "lost its node. Run again"),
    "preempted": (r"'PREEMPTED'", "was preempted. Run again"),
    "deadline": (
        r"'DEADLINE'",
        "did not start in time: its node is down, or busy past `publish.wait_minutes`",
    ),
    "cancelled": (r"'CANCELLED'", "was cancelled. Run again"),
    "forgotten": (r"'FORGOTTEN'", "is no longer known to SLURM. Run again"),
}


class Job(NamedTuple):
    id: str
    state: str
    comment: str  # Snakemake puts the rule and its wildcards here.


class Node(NamedTuple):
    state: str
    partitions: list[str]  # The likeliest comes first.


class Limits(NamedTuple):
    mem_mb: int
    minutes: int | None
    cores: int


def available() -> bool:
    return shutil.which("sinfo") is not None


def site_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in SITE_VARIABLES if name in os.environ}


def ask(*command: str) -> list[str]:
    env = {name: v for name, v in os.environ.items() if not name.startswith(COMMAND_DEFAULTS)}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
    except subprocess.TimeoutExpired:
        raise TokenmillError(f"{command[0]} does not answer. Is SLURM up?") from None
    if done.returncode:
        raise TokenmillError(f"{command[0]} failed: {done.stderr.strip()}. Is SLURM up?")
    return done.stdout.splitlines()


def _most_nodes_in(hostlist: str) -> int:
    """Counted from the ends of the ranges, since ClusterShell would list each node first."""

    def size(ranges: str) -> int:
        pairs = re.findall(r"(\d+)(?:\s*-\s*(\d+))?", ranges)
        return sum(abs(int(last[:30] or first[:30]) - int(first[:30])) + 1 for first, last in pairs)

    names = re.findall(r"(?:\[[^][]*\]|[^,[])+", hostlist)
    return sum(math.prod(map(size, re.findall(r"\[([^][]*)\]", name))) for name in names)


def expand_hostlist(hostlist: str) -> list[str]:
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    if _most_nodes_in(hostlist) > MOST_NODES:
        raise UsageError(f"{hostlist[:80]!r} names over {MOST_NODES:,} nodes. Check its ranges.")
    try:
        names = [str(name) for name in NodeSet(hostlist, resolver=RESOLVER_NOGROUP)]
    except NodeSetException:
        names = []
    # Node names reach sbatch through a shell, unquoted.
    if not names or not all(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name) for name in names):
        raise UsageError(f"{hostlist!r} is not a list of nodes. Write it like gpu[01-16],gpu20.")
    return names


def node_states(partition: str | None) -> dict[str, Node]:
    rows = ask("sinfo", "-N", "-h", "-o", "%N %T %P %a", *(["-p", partition] if partition else []))
    fields = [row.split() for row in rows]
    nodes = {name: Node(state, []) for name, state, *_ in fields}
    # A partition that is up comes before one that is not, and the default one before the others.
    fields.sort(key=lambda f: (f[3:] not in ([], ["up"]), not f[2].endswith("*")))
    for name, _, holder, *_ in fields:
        nodes[name].partitions.append(holder.rstrip("*"))
    return nodes


def usable(state: str) -> bool:
    """A state that a later SLURM adds counts as healthy, since a deadline bounds the wait."""
    return not OUT_OF_SERVICE.search(state.lower())


def _minutes(limit: str) -> int | None:
    """sinfo writes [[DAYS-]HOURS:]MINUTES:SECONDS, or a word if there is no limit."""
    found = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):\d+", limit)
    return (int(found[1] or 0) * 24 + int(found[2] or 0)) * 60 + int(found[3]) if found else None


def partition_limits() -> dict[str, Limits]:
    """The most that one job can get in each partition. The default one is also under ""."""
    limits: dict[str, Limits] = {}
    for row in ask("sinfo", "-h", "--exact", "-o", "%P %m %l %c"):
        partition, memory, time_limit, cores = row.split()
        found = Limits(int(memory.rstrip("+")), _minutes(time_limit), int(cores.rstrip("+")))
        for name in (partition[:-1], "") if partition.endswith("*") else (partition,):
            limits[name] = max(limits.get(name, found), found, key=lambda each: each.mem_mb)
    return limits


def live_jobs() -> set[str]:
    """The ids of this user's jobs. An array's tasks go by the ids that they see themselves."""
    return set(ask("squeue", "-h", "--all", "-u", str(os.getuid()), "-o", "%A"))


def run_jobs(run: str, ended_too: bool = False) -> list[Job]:
    """The jobs of one Snakemake run, which all bear its name."""
    states = ["--states=all"] if ended_too else []
    rows = ask("squeue", "-h", "--all", f"--name={run}", *states, "-o", "%i|%T|%k")
    return [Job(*row.split("|", 2)) for row in rows]


def ending_of(report: str) -> str | None:
    return next((name for name, (sign, _) in ENDINGS.items() if re.search(sign, report)), None)


def explain(report: str) -> str:
    """How a job ended, from the executor's message and SLURM's own log. It follows "job N"."""
    if refused := re.search(r"(?s)sbatch failed. The error message was '(.*?)'\.\n", report):
        reason = "; ".join(refused[1].replace("sbatch: error: ", "").splitlines())
        remedy = "Check the profile's account, partition and resources"
        if "--nodelist" in report:
            remedy += ", or set `publish`'s own: partition, gres, account, qos and constraint"
        return f"refused the job: {reason}. {remedy}"
    if ending := ending_of(report):
        return ENDINGS[ending][1]
    return f"failed: {report.splitlines()[0].partition('. ')[0].rstrip('.')}"


def cancel_orphans(run: str) -> None:
    """End the jobs of a head that was killed: as they start or fail, they delete outputs."""
    if jobs := run_jobs(run):
        names = name_some(job.id for job in jobs)
        notice(f"cancelling SLURM jobs left by an interrupted run here: {names}")
        ask("scancel", f"--name={run}", f"--user={os.getuid()}")
        deadline = time.monotonic() + 120  # A job on a dead node may take long to go.
        while run_jobs(run) and time.monotonic() < deadline:
            time.sleep(1)


def job_comment(rule: str, wildcard: str) -> str:
    """The comment that Snakemake's executor gives a SLURM job. `status` finds jobs by it."""
    return f"rule_{rule}" + (f"_wildcards_{wildcard.replace('/', '_')}" if wildcard else "")


def without_token(comment: str) -> str:
    """A publishing job's comment, less the token that is new in each run."""
    return re.sub(r"(?<=_node_wildcards_)[0-9a-f]{8}_", "", comment)

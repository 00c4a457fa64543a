"""The job behind the rule download_files: fetch the remote files of a shard."""

from tokenmill.base.errors import TokenmillError, name_some
from tokenmill.base.web import Refused
from tokenmill.download.fetch import fetch
from tokenmill.plan.model import Plan, Step


def download(plan: Plan, name: str) -> Step:
    refusals = []
    for file in plan.files_of(name):
        try:
            fetch(file, again=f"download/{name}" in plan.forced)
        except Refused as refusal:  # The other files of a group can still be fetched.
            refusals.append(str(refusal))
    if refusals:
        raise TokenmillError(name_some(refusals))
    return Step()

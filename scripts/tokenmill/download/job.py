"""The job behind the rule download_files."""

from pathlib import Path

from tokenmill.download.fetch import fetch
from tokenmill.errors import TokenmillError, name_some
from tokenmill.files import Stored, write_json
from tokenmill.plan.model import Plan
from tokenmill.plan.records import Step
from tokenmill.web import Refused


def download(plan: Plan, name: str) -> None:
    files, refusals = plan.downloads(name), []
    for file in files:
        try:
            fetch(file)
        except Refused as refusal:  # the rest of a group can still come
            refusals.append(str(refusal))
    if refusals:
        raise TokenmillError(name_some(refusals))
    step = f"download/{name}"
    stored = [Stored.of(Path(file.path), "") for file in files]
    write_json(plan.paths.marker(step), Step(settings=plan.steps[step], files=stored))

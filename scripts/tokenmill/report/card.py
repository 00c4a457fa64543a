"""The job behind the rule write_card: the README of `export.text`, which says what the data is."""

import re
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import jinja2

from tokenmill.base.errors import printable
from tokenmill.base.files import digest, write_bytes
from tokenmill.base.sections import listed
from tokenmill.base.web import is_url, redact
from tokenmill.config.model import Source
from tokenmill.corpus.training import exported_content
from tokenmill.plan.model import Plan, Step
from tokenmill.plan.tokenizer import tokenizer_digest
from tokenmill.report.summary import build_summary
from tokenmill.steps.records import TextPart

PART = re.compile(r"train-\d{5,}\.parquet")


def _as_text(value: object) -> str:
    """Numbers get commas. Whatever Markdown or HTML could read as more than text is escaped."""
    if isinstance(value, int):
        return f"{value:,}"
    special = r"[\\`*_{}\[\]<>|&~!#$]|:(?=//)"
    return re.sub(special, lambda found: f"&#{ord(found[0])};", printable(str(value)))


def _origin(source: Source) -> str:
    """The card is meant to be published, so it has no local path."""
    entries = [*listed(source.files), *listed(source.url_list)]
    remote = [redact(entry) for entry in entries if is_url(entry)]
    named = filter(None, [source.preset, source.hub, source.hub and source.config, *remote[:3]])
    return ", ".join(named) or "local files"


def write_card(plan: Plan, instance: str) -> Step:
    parts, config = list(plan.read_all("text", TextPart)), plan.config
    files = {Path(file.path).name: file.checksum for part in parts for file in part.files}
    # A reader takes every such file, so none of an earlier sample's may stay.
    for path in plan.paths.text.iterdir():
        if PART.fullmatch(path.name) and path.name not in files:
            path.unlink()
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
    )
    tokenizer = config.tokenizer.source or "trained on this data"
    text = environment.get_template("card.md").render(
        summary=build_summary(plan),
        config=config,
        origins={name: _origin(source) for name, source in config.sources.items()},
        languages=sum((Counter(part.languages) for part in parts), Counter[str]()).most_common(50),
        tokenizer=Path(tokenizer).name if Path(tokenizer).expanduser().exists() else tokenizer,
        digests={
            "tokenizer": tokenizer_digest(plan),
            "text": digest(files),
            "tokens": digest(exported_content(plan)),
        },
        version=version("tokenmill"),
    )
    return Step(files=[write_bytes(plan.paths.text / "README.md", text.encode())])

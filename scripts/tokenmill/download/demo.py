"""The demo's corpus: the docstrings and source of the Python that runs it."""

import ast
import gzip
import json
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from tokenmill.base.files import write_bytes
from tokenmill.sources.presets import DEMO_FILES


def _docstrings(source: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield ast.get_docstring(node) or ""


def demo_file(name: str, path: Path) -> None:
    kind, number = re.split(r"[-.]", name)[:2]
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    lines = []
    for module in modules[int(number) :: DEMO_FILES]:
        source = module.read_text(encoding="utf-8", errors="replace")
        texts = _docstrings(source) if kind == "docs" else source.split("\n\n\n")
        records = ({"text": text, "module": module.stem} for text in texts if text)
        lines += [json.dumps(record) + "\n" for record in records]
    write_bytes(path, gzip.compress("".join(lines).encode(), mtime=0))

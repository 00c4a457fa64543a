"""The jobs behind `export.text`: the training documents as Parquet, from the raw files."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain, compress, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_128_hexdigest

from tokenmill.base.files import Stored, checksum, drafted
from tokenmill.corpus.documents import Corpus, StoredShard
from tokenmill.corpus.rounds import selected_fates
from tokenmill.edit.reread import reread
from tokenmill.formats.attributes import Values, read_values
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.shard import Array
from tokenmill.plan.model import Plan
from tokenmill.steps.records import TextColumns, TextPart
from tokenmill.steps.reuse import require_inputs, reuse_or_build

GROUP_BYTES = 64 << 20
OWN_COLUMNS = ("text", "source", "messages")


def _column_name(field: str) -> str:
    return f"field_{field}" if field in OWN_COLUMNS else field


def _type_of(values: Values) -> str:
    stored = {type(value) for value in values.distinct[0]} - {type(None)}
    numbers = values.numbers[~np.isnan(values.numbers)]
    if stored:
        return "bool" if stored == {bool} and not len(numbers) else "string"
    is_whole = (numbers == numbers.round()).all() and abs(numbers).max(initial=0) < 2**53
    return "null" if not len(numbers) else "int64" if is_whole else "float64"


def type_columns(plan: Plan, instance: str) -> TextColumns:
    """All files of a data set must have the same types, so a column that is mixed becomes text."""
    found: dict[str, set[str]] = {}
    for shard in (each for each in Corpus(plan).shards.values() if each.places):
        for name, path in shard.column_paths.items():
            types = found.setdefault(name, set())
            for values in () if "string" in types else read_values(Path(path), name):
                types.add(_type_of(values))
    record = TextColumns()
    for name, types in found.items():
        types = types - {"null"} - ({"int64"} if "float64" in types else set())
        record.types[name] = types.pop() if len(types) == 1 else "string"
    return record


def _cells(shard: StoredShard, name: str, kind: str) -> Iterator[Any]:
    if name not in (paths := shard.column_paths):
        return repeat(None)
    blocks = read_values(Path(paths[name]), name)
    cells = (block[row] for block in blocks for row in range(len(block.numbers)))
    if kind != "string":
        return cells
    spelled = (c if isinstance(c, str | None) else json.dumps(c, ensure_ascii=False) for c in cells)
    return (cell and cell.encode(errors="replace").decode() for cell in spelled)


def _tables(
    shard: StoredShard, trained: Array, types: dict[str, str], schema: Any
) -> Iterator[Any]:
    require_inputs(shard.plan, shard.plan.shards[shard.name])
    cells = {_column_name(name): _cells(shard, name, kind) for name, kind in types.items()}
    done = 0
    for found, _ in reread(shard.plan, shard.name):
        count = len(found.texts)
        chats = (json.dumps(chat["messages"], ensure_ascii=False) for chat in found.chats)
        own = found.texts, repeat(shard.source), chats if found.chats else repeat(None)
        columns: dict[str, Any] = dict(zip(OWN_COLUMNS, own, strict=True)) | cells
        chosen = trained[done : (done := done + count)].tolist()
        kept = {name: list(compress(islice(columns[name], count), chosen)) for name in schema.names}
        yield pa.table(kept, schema)


def write(plan: Plan, batch: str) -> TextPart:
    corpus, types = Corpus(plan), plan.read("text_columns/all", TextColumns).types
    with selected_fates(plan) as fates:
        shards = [corpus.shards[name] for name in plan.batches[batch]]
        trained = [(s, fates.read(s.places.start, len(s.places)) == CODE["train"]) for s in shards]
    trained = [(shard, own) for shard, own in trained if own.any()]
    has_chats = any(source.chat for source in plan.config.sources.values())
    names = dict.fromkeys(OWN_COLUMNS if has_chats else OWN_COLUMNS[:2], "string")
    names |= {_column_name(name): kind for name, kind in types.items()}
    schema = pa.schema({name: pa.type_for_alias(kind) for name, kind in names.items()})
    path = plan.paths.text / f"train-{[*plan.batches].index(batch):05d}.parquet"

    def build() -> TextPart:
        languages, pending = Counter[str](), list[Any]()
        with drafted(path) as draft, pq.ParquetWriter(draft, schema, compression="zstd") as out:
            for table in chain.from_iterable(_tables(*each, types, schema) for each in trained):
                if "language" in types:
                    languages.update(map(str, filter(None, table["language"].to_pylist())))
                pending.append(table)
                if sum(each.nbytes for each in pending) >= GROUP_BYTES:
                    out.write_table(pa.concat_tables(pending))
                    pending = []
            if any(pending):
                out.write_table(pa.concat_tables(pending))
        return TextPart(files=[Stored.of(path, checksum(path))], languages=dict(languages))

    if not trained:  # `datasets` cannot open a file that has no rows.
        return TextPart()
    stored = [
        [s.name, s.checked.sidecar_checksum, xxh3_128_hexdigest(own.data)] for s, own in trained
    ]
    stored += [[file.checksum for file in s.attributes.columns.values()] for s, _ in trained]
    content = path.name, list(names.items()), stored
    return reuse_or_build(plan, f"text/{batch}", TextPart, content, build)

"""Each format gives the same documents however it was saved, packed or cut."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import sys
import tracemalloc
from collections import Counter
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import SAMPLES, make_texts, needs_samples
from tokenmill.base.errors import InputError
from tokenmill.readers import reader, streams
from tokenmill.readers.model import Piece, ReadOptions

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXTS = ["Café, s'il vous plaît.", 'She said "no";\nthen left.', "日本語 👩‍👩‍👧 \u2028 end"]


def named_gzip(data):
    with gzip.GzipFile("part.jsonl", "wb", fileobj=(packed := io.BytesIO()), mtime=0) as file:
        file.write(data)
    return packed.getvalue()


PACKERS = {
    "gzip": named_gzip,
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
}


def jsonl(texts, key="text"):
    return "".join(json.dumps({"id": 1, key: text}, ensure_ascii=False) + "\n" for text in texts)


def table(texts, delimiter=",", key="text", end="\n"):
    rows = [("id", key), *enumerate(texts)]
    csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator=end).writerows(rows)
    return out.getvalue()


FORMATS = {
    "a.jsonl": jsonl,
    "a.json": lambda texts, key="text": json.dumps([{key: t} for t in texts], indent=1) + "\n",
    "a.csv": table,
    "a.tsv": lambda texts, key="text": table(texts, "\t", key),
    "a.txt": lambda texts, key="": "\n\n".join(texts) + "\n",
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: f"\n\n{text}\n  \n\n".encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "gzip with a mark": lambda text: named_gzip(text.encode("utf-8-sig")),
}


def read_pieces(path, cuts=(), **options):
    """Documents and drops, each with its line in the whole file, and the count of repairs."""
    settings, documents, drops, base, repaired = ReadOptions(**options), [], [], 0, 0
    for start, stop in pairwise([0, *cuts, None]):
        for block in reader.read(Piece(str(path), start, stop), settings):
            records = reader.parse(block, settings)
            documents += [(base + n, t) for n, t in zip(records.lines, records.texts, strict=True)]
            drops += [(base + drop.line, drop.reason, drop.cause) for drop in records.drops]
            base, repaired = base + records.span, repaired + records.repaired
    return documents, sorted(drops), repaired


@pytest.fixture
def saved(tmp_path):
    def save(name, data):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return save


def texts_of(path, **options):
    return list(reader.read_texts(str(path), ReadOptions(**options)))


def columnar(kind, rows, group=None):
    data, sink = pa.Table.from_pylist(rows), pa.BufferOutputStream()
    if kind == "parquet":
        pq.write_table(data, sink, row_group_size=group)
    else:
        with (pa.ipc.new_file if kind == "feather" else pa.ipc.new_stream)(
            sink, data.schema
        ) as out:
            out.write_table(data, group)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", FORMATS)
def test_a_file_reads_the_same_however_it_was_saved(saved, name, way):
    assert texts_of(saved(name, SAVED[way](FORMATS[name](TEXTS))), document="paragraph") == TEXTS


@pytest.mark.parametrize("name", FORMATS)
def test_letter_case_of_key_and_extension_is_ignored(saved, name):
    path = saved(name.upper(), FORMATS[name](TEXTS, key="Text"))
    assert texts_of(path, document="paragraph") == TEXTS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_unmarked_utf16_that_is_valid_utf8_needs_its_encoding(saved, encoding):
    text = "привет как твои дела сегодня"
    path = saved("a.txt", f"{text}\n".encode(encoding))
    with pytest.raises(InputError, match="Set `encoding`"):
        texts_of(path)
    assert texts_of(path, encoding=encoding) == [text]


def test_another_encoding_is_named_as_the_cause_and_can_be_set(saved):
    for name, write in FORMATS.items():
        path = saved(name, write(["Café"]).replace("\\u00e9", "é").encode("cp1252"))
        with pytest.raises(InputError, match=r"0xe9 is not UTF-8; set `encoding`"):
            texts_of(path)
        assert texts_of(path, encoding="cp1252") == ["Café"]


def test_text_is_cut_by_file_line_or_paragraph(saved):
    path = saved("a.txt", "one\ntwo\n \n\nthree\n")
    assert read_pieces(path)[0] == [(1, "one\ntwo\n \n\nthree")]
    assert read_pieces(path, document="line")[0] == [(1, "one"), (2, "two"), (5, "three")]
    assert read_pieces(path, document="paragraph")[0] == [(1, "one\ntwo"), (5, "three")]


def test_tables_as_spreadsheets_save_them(saved):
    for data in table(TEXTS, ";"), "sep=;\n" + table(TEXTS, ";"), table(TEXTS, end="\r"):
        assert texts_of(saved("a.csv", data)) == TEXTS
    documents, drops, _ = read_pieces(saved("a.csv", "Title\n" + table(["a"]) + table(["b"])))
    assert documents == [(3, "a"), (5, "b")]
    assert drops == [(1, "above_header", ""), (4, "repeated_header", "")]


def test_ambiguous_tables_name_the_cause(saved):
    with pytest.raises(InputError, match=r"line 2: the row has 3 cells, but the header has 2"):
        texts_of(saved("a.csv", "id,text\n1,one, two\n"))
    with pytest.raises(InputError, match="both 'Text' and 'TEXT'"):
        texts_of(saved("a.csv", "Text,TEXT\none,two\n"))
    path = saved("a.tsv", 'id\ttext\n1\t"No," she said\n')
    with pytest.raises(InputError, match=r"line 2: a quote .* `quoted: false`"):
        texts_of(path)
    assert texts_of(path, quoted=False) == ['"No," she said']


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet", "arrow", "feather"])
def test_nested_fields_give_the_text_and_filter_records(saved, kind):
    sets = ["RedPajamaC4", "RedPajamaBook", "RedPajamaC4"]
    rows = [{"doc": {"body": t}, "meta": {"set": s}} for t, s in zip(TEXTS, sets, strict=True)]
    if kind.startswith("json"):
        data = json.dumps(rows) if kind == "json" else "\n".join(map(json.dumps, rows))
    else:
        data = columnar(kind, rows, 2)
    path = saved(f"a.{kind}", data)
    found = read_pieces(path, text_field="doc.body", where={"meta.set": ["RedPajamaC4"]})
    assert found == ([(1, TEXTS[0]), (3, TEXTS[2])], [(2, "filtered", "")], 0)
    with pytest.raises(InputError, match=rf"a\.{kind}.*no field 'text' \(keys seen: 'doc', 'meta'"):
        texts_of(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_nan_elsewhere_is_harmless_and_a_lone_surrogate_is_replaced_and_counted(saved, name):
    rows = ['{"score": NaN, "text": "a"}', r'{"text": "b\ud800"}', r'{"text": "\ud83d\ude00"}']
    path = saved(name, "\n".join(rows) if name == "a.jsonl" else f"[{','.join(rows)}]")
    assert read_pieces(path) == ([(1, "a"), (2, "b\ufffd"), (3, "😀")], [], 1)


@pytest.mark.parametrize("codec", PACKERS)
def test_every_member_is_read_whatever_the_name(saved, codec):
    texts = make_texts(50) + ["word " * 1000] * 110  # more than one block comes from one read
    data = jsonl(texts).encode()
    parts = data[:100], b"", data[100:-7], data[-7:]
    packed = b"".join(map(PACKERS[codec], parts))
    for name in "a.jsonl", "a.json.gz", "a.JSONL.ZST", "a":
        assert texts_of(saved(name, packed)) == texts


@pytest.mark.parametrize("codec", PACKERS)
def test_members_may_end_anywhere_in_a_read(codec):
    parts = [b"first " * 20, b"", b"second " * 20]
    packed = b"".join(map(PACKERS[codec], parts))
    for size in range(1, len(packed) + 1):
        chunks = (packed[at : at + size] for at in range(0, len(packed), size))
        assert b"".join(streams.decompress("a", chunks, codec)) == b"".join(parts), size


@pytest.mark.parametrize("codec", PACKERS)
def test_a_cut_anywhere_inside_a_member_is_an_error(saved, codec):
    first, second = (PACKERS[codec](jsonl([text]).encode()) for text in TEXTS[:2])
    for size in set(range(len(first + second))) - {len(first)}:
        with pytest.raises(InputError, match=r"a\.jsonl\.gz: .*(truncated|corrupt|not start as)"):
            texts_of(saved("a.jsonl.gz", (first + second)[:size]))


@pytest.mark.parametrize("codec", PACKERS)
def test_damage_in_a_later_member_is_an_error(saved, codec):
    member = PACKERS[codec](jsonl(make_texts(20)).encode())
    flipped = [member[:at] + bytes([member[at] ^ 0x55]) + member[at + 1 :] for at in (0, 200)]
    for rest in *flipped, b"<html>an error page</html>":
        with pytest.raises(InputError, match=f"the {codec} data is (corrupt|truncated)"):
            texts_of(saved("a.jsonl.gz", member + rest))


def test_skippable_zstd_frames_are_passed(saved):
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0abcd"
    packed = b"".join(skippable + PACKERS["zstd"](jsonl([text]).encode()) for text in TEXTS)
    assert texts_of(saved("a.jsonl.zst", packed)) == TEXTS


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather"])
def test_a_truncated_columnar_file_is_an_error(saved, kind):
    data = columnar(kind, [{"text": text} for text in TEXTS], 1)
    for size in range(0, len(data), 8):
        with pytest.raises(InputError, match=rf"a\.{kind}: .*(truncated|does not start)"):
            texts_of(saved(f"a.{kind}", data[:size]))


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 5\n"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        *((name, LFS, "Git LFS pointer") for name in ("a.parquet", "a.jsonl.zst", "a.txt")),
        *((name, "\n<!DOCTYPE html><p>", "HTML page") for name in ("a.json.gz", "a.csv", "a.txt")),
        ("a.jsonl", "<?xml version='1.0'?><Error>AccessDenied</Error>", "XML page"),
        ("a.json.gz", "Entry not found", "does not start as json"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "truncated"),
        ("a.jsonl", '{"text": "a"}\n\0\0\0\0', "truncated"),
        ("a.json", '[{"text": "a"}, {"te', "truncated"),
        ("a.json", '[{"text": "a"}', "truncated"),
        ("a.json", '[{"text": "a"},\n]', "a comma follows its last item"),
        ("a.json", '[{"text": "a",}]', "Expecting property name"),
        ("a.json", '[{"text": "a"}][{"text": "b"}]', "more follows"),
        ("a.csv", 'id,text\n1,"cut', "truncated"),
        ("a.txt", "a" * 99 + "\nb\0\0\0\0", "line 2: it holds binary data"),
        ("a.jsonl.gz", named_gzip(named_gzip(b"{}")), "compressed twice"),
        ("a.dat", "plain words", "Set `format`"),
    ],
)
def test_a_broken_file_is_an_error_and_no_mere_bad_record(saved, name, data, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_pieces(saved(name, data))


def test_bad_records_have_a_line_and_a_cause(saved):
    lines = ['{"text": "a"}', "", '{"text": null}', "{broken", '{"body": 1}', "7", '{"text": "b"}']
    documents, drops, _ = read_pieces(saved("a.jsonl", "\n".join(lines)))
    assert documents == [(1, "a"), (7, "b")]
    causes = {3: "null", 4: "invalid JSON at column 2", 5: "keys seen: 'body'", 6: "not an object"}
    assert [line for line, _, cause in drops if causes[line] in cause] == list(causes)


@pytest.mark.parametrize("name", [*FORMATS, "whole.txt"])
def test_an_oversized_record_is_refused_without_being_held(saved, name):
    limit, size = 1 << 18, 12 << 20
    text = "a line of some words\n" * (size // 21)
    path = saved(name, FORMATS[name.replace("whole", "a")](["small", text]))
    document = "file" if name == "whole.txt" else "paragraph"
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"(line|item) \d: .*larger than `max_record_size`"):
            texts_of(path, max_record_size=limit, document=document)
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()


def test_the_size_limit_is_in_bytes_and_spares_the_next_record(saved):
    texts = ["é" * 40, "b"]
    for path in (
        saved("a.jsonl", jsonl(texts)),
        saved("a.txt", "\n".join(texts)),
        saved("a.parquet", columnar("parquet", [{"text": text} for text in texts])),
    ):
        documents, drops, _ = read_pieces(path, max_record_size=60, document="line")
        assert (documents, [drop[:2] for drop in drops]) == ([(2, "b")], [(1, "bad_record")])
    assert ReadOptions().max_record_size == 256 << 20


LINES = st.one_of(
    st.text(max_size=30).map(lambda text: jsonl([text]).rstrip("\n").encode()),
    st.sampled_from(
        [
            *(b"", b"{broken", b'{"text": 1}', b'{"TEXT": "a"}', b'{"text": "a", "n": NaN}'),
            *(b'{"text": "\\ud800"}', b'{"text": "\xff"}', b'{"text": "a", "other": "\xff"}'),
            b'{"text": "a", "n": ' + b"1" * 5000 + b"}",
        ]
    ),
)


def some_cuts(data, path):
    return sorted(data.draw(st.sets(st.integers(1, path.stat().st_size), max_size=12)))


@given(st.lists(LINES, max_size=20), st.sampled_from([b"\n", b"\r\n"]), st.data())
def test_json_lines_are_the_same_whatever_the_byte_ranges(saved, lines, end, data):
    path = saved("a.jsonl", end.join([b'{"text": "first"}', *lines, b'{"text": "last"}']))
    whole = read_pieces(path)
    assert len(whole[0]) + len(whole[1]) == 2 + sum(map(bool, lines))
    assert read_pieces(path, some_cuts(data, path)) == whole
    starts = [at + 1 for at, byte in enumerate(path.read_bytes()) if byte == ord("\n")]
    assert read_pieces(path, starts) == whole


@given(st.lists(st.text(max_size=30), min_size=1, max_size=30), st.integers(1, 9), st.data())
def test_parquet_rows_are_the_same_whatever_the_byte_ranges(saved, texts, group, data):
    path = saved("a.parquet", columnar("parquet", [{"n": 1, "text": t} for t in texts], group))
    assert read_pieces(path, some_cuts(data, path))[0] == list(enumerate(texts, 1))


@given(st.sampled_from(list(FORMATS)), st.sampled_from(list(SAVED)), st.data())
def test_a_file_that_cannot_be_split_is_read_once(saved, name, way, data):
    path = saved(name, SAVED[way](FORMATS[name](TEXTS)))
    documents = read_pieces(path, some_cuts(data, path), document="paragraph")[0]
    assert [text for _, text in documents] == TEXTS


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64])
def test_documents_do_not_depend_on_the_size_of_a_read(saved, monkeypatch, size):
    monkeypatch.setattr(reader, "BLOCK", size)
    for name, write in FORMATS.items():
        for way, encode in SAVED.items():
            assert texts_of(saved(name, encode(write(TEXTS))), document="paragraph") == TEXTS, way
    documents, drops, _ = read_pieces(saved("a.json", '["a", 1234.5e+10, "b"]'))
    assert (documents, len(drops)) == ([(1, "a"), (3, "b")], 1)


@needs_samples
def test_real_corpora_read_as_the_standard_libraries_read_them():
    seen = Counter()
    for path in [
        *SAMPLES.glob("**/*.gz"),
        *SAMPLES.glob("**/*.jsonl"),
        *SAMPLES.glob("*/*.parquet"),
    ]:
        if path.suffix == ".parquet":
            expected = pq.read_table(path)["text"].to_pylist()
        else:
            with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
                expected = [json.loads(line)["text"] for line in file if line.strip()]
        documents, drops, _ = read_pieces(path, [path.stat().st_size // 2])
        assert ([text for _, text in documents], drops) == (expected, []), path
        seen[path.suffix] += 1
    assert set(seen) == {".gz", ".jsonl", ".parquet"}

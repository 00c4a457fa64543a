"""Archives, dumps and text files with separators give each document whole, or an error."""

import gzip
import io
import json
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import make_texts
from tokenmill.base.errors import InputError
from tokenmill.readers import reader, text_records
from tokenmill.readers.model import Piece, ReadOptions


def tar(members, mode="w"):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode=mode) as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return out.getvalue()


def zipped(members):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return out.getvalue()


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def wet(*pages, kind="conversion"):
    def record(kind, body, more=""):
        head = f"WARC/1.0\r\nWARC-Type: {kind}\r\n{more}Content-Length: {len(body.encode())}"
        return f"{head}\r\n\r\n{body}\r\n\r\n".encode()

    language = "WARC-Identified-Content-Language: {}\r\n".format
    return record("warcinfo", "a: b\r\n") + b"".join(
        record(kind, page, language("deu" if n else "eng")) for n, page in enumerate(pages)
    )


@pytest.fixture
def read(tmp_path):
    """Save a file and give its texts, its notices and its bad records' causes."""

    def read(name, data, **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        settings = ReadOptions(**options)
        blocks = [
            reader.parse(b, settings) for b in reader.read(Piece(str(tmp_path / name)), settings)
        ]
        assert all(block.count == len(block.texts) + len(block.drops) for block in blocks)
        return (
            [text for block in blocks for text in block.texts],
            " ".join(text for block in blocks for text in block.notices + block.doubts),
            [drop.cause for block in blocks for drop in block.drops if drop.cause],
        )

    return read


PACKERS = {"a.tar": tar, "a.tgz": lambda members: tar(members, "w:gz"), "a.zip": zipped}


@pytest.mark.parametrize("name", PACKERS)
def test_an_archive_gives_its_members_documents_in_order(read, name):
    many = make_texts(3000)
    pq.write_table(pa.table({"text": ["column"]}), parquet := io.BytesIO())
    members = {
        "./z/1.txt": "One.\r\n".encode("utf-16"),
        "README.md": b"About",
        "__MACOSX/._1.txt": b"\0\5\26\7",
        "big.jsonl.gz": gzip.compress(jsonl(many)),
        "t.csv": b"id,text\n1,cell\n",
        "p.parquet": parquet.getvalue(),
        "subset00-1_data.xz": tar({"2.txt": b"Two."}, "w:xz"),
        "inner.zip": zipped({"test.txt": b"Three."}),
        "valid.txt": b"Four.",
    }
    texts, said, bad = read(name, PACKERS[name](members))
    assert (texts, bad) == (["One.", *many, "cell", "column", "Two.", "Three.", "Four."], [])
    assert "not data: README.md, __MACOSX/._1.txt" in said


def test_a_bad_record_is_placed_within_its_member(read):
    members = {"a.jsonl": b"{}\n", "b.jsonl": jsonl(make_texts(5000)) + b"{]\n"}
    causes = read("a.tar", tar(members))[2]
    assert [cause.split(":")[0] for cause in causes] == ["a.jsonl, line 1", "b.jsonl, line 5001"]


@pytest.mark.parametrize("name", PACKERS)
def test_an_archive_that_is_cut_anywhere_is_an_error(read, name):
    data = PACKERS[name]({f"{n}.txt": b"Some text. " * 60 for n in range(3)})
    ends = range(512, 3 * 1536 + 1, 128) if name == "a.tar" else range(8, len(data), 7)
    for end in ends:
        with pytest.raises(InputError):
            read(name, data[:end])


def test_joined_tars_are_read_to_the_end_and_a_damaged_header_is_no_end(read):
    data = tar({"1.txt": b"One.", "2.txt": b"Two."})
    assert read("a.tar", data + data)[0] == ["One.", "Two."] * 2
    with pytest.raises(InputError, match="bad checksum at byte 1,024"):
        read("a.tar", data.replace(b"2.txt", b"3.txt"))


def test_an_archive_without_data_or_nested_without_end_is_refused(read):
    with pytest.raises(InputError, match=r"holds no data file \(it has a.raw\). Set `format`"):
        read("a.zip", data := zipped({"a.raw": b"One."}))
    assert read("a.zip", data, format="text")[0] == ["One."]
    for _ in range(3):
        data = zipped({"a.zip": data})
    with pytest.raises(InputError, match="nested more than 3 deep"):
        read("a.zip", data)


def test_wet_pages_are_cut_by_their_lengths(read):
    pages = ["Café\n\nWARC/1.0\r\nis a format", "Zwei."]
    assert read("a.warc.wet.gz", gzip.compress(wet(*pages)))[0] == pages
    assert read("a", wet(*pages), where={"language": ["deu"]})[0] == pages[1:]
    with pytest.raises(InputError, match="record 2: it is truncated"):
        read("a.wet", wet(*pages)[:-6])
    with pytest.raises(InputError, match="Use the crawl's WET files"):
        read("a.warc", wet("<html>", kind="response"))


def test_wikiextractor_pages_lose_their_markup(read):
    page = '<doc id="{0}" url="u?curid={0}" title="A &amp; {0}">\nTitle\n\nText {0}.\n\n</doc>\n'
    data, pages = page.format(1) + page.format(2), ["Title\n\nText 1.", "Title\n\nText 2."]
    assert read("wiki_00", data)[0] == read("wiki_00", data.replace("\n", "\r\n"))[0] == pages
    assert read("a.txt", data, format="wikiextractor", where={"title": ["A & 2"]})[0] == pages[1:]
    assert "set `format: wikiextractor`" in read("a.txt", data)[1]
    for broken in data[:-8], data.replace("</doc>\n", "", 1):
        with pytest.raises(InputError, match="never closed"):
            read("wiki_00", broken)


@given(
    st.lists(
        st.text("ab <|\n", min_size=1).filter(
            lambda t: all(t.split("\n")[n].strip() for n in (0, -1))
        )
    ),
    st.sampled_from(["<|end|>", "\n<|end|> \n"]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 9),
)
def test_a_separator_cuts_documents_wherever_a_read_ends(texts, between, line_end, size):
    data = "".join(text + between for text in texts).replace("\n", line_end).encode()
    chunks = (data[at : at + size] for at in range(0, len(data), size))
    blocks = text_records.read_text("a", chunks, ReadOptions(separator="<|end|>"))
    assert [text for block in blocks for text in block.texts] == texts


def test_a_separator_that_never_comes_is_noticed_and_bounded(read):
    assert "is not in it" in read("a.txt", "One.\n\nTwo.", separator=r"\n\n")[1]
    with pytest.raises(InputError, match="Check `separator`"):
        read("a.txt", "word " * 100, separator="#", max_record_size=99)


def test_pretty_printed_objects_are_records(read):
    one = json.dumps({"id": 1, "text": "One."}, indent=2)
    assert read("a.json", one)[0] == read("a.json", '{"id": 1,\n "text": "One."}')[0] == ["One."]
    assert read("a.jsonl", f"{one}\n{one}\n")[0] == ["One."] * 2
    with pytest.raises(InputError, match="truncated"):
        read("a.json", f"{one}\n{one[:-4]}")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
def test_lists_and_several_fields_are_joined(read, name):
    turns = [{"content": "Hi."}, {"content": None}, {"content": "Hello."}]
    record = {"title": "T", "input": "", "lines": ["a", "b"], "messages": turns}
    pq.write_table(pa.Table.from_pylist([record]), parquet := io.BytesIO())
    data = {"a.jsonl": json.dumps(record), "a.json": json.dumps([record])}.get(
        name, parquet.getvalue()
    )
    assert read(name, data, text_field="lines")[0] == ["a\n\nb"]
    assert read(name, data, text_field="messages.content")[0] == ["Hi.\n\nHello."]
    assert read(name, data, text_field="title", more_fields=("input", "lines"))[0] == [
        "T\n\na\n\nb"
    ]
    assert "add one of its keys ('content')" in read(name, data, text_field="messages")[2][0]
    assert "no field 'txet'" in read(name, data, text_field="messages.txet")[2][0]


def test_quotes_that_swallow_rows_are_refused_but_a_cell_of_several_lines_is_not(read):
    data = 'id\ttext\n1\t"We leave.\n2\tBring bread.\n3\tBe on time."\n'
    with pytest.raises(InputError, match="lines 2 to 4"):
        read("a.tsv", data)
    assert len(read("a.tsv", data, trusts_quotes=True)[0]) == 1
    assert len(read("a.tsv", 'id\ttext\n1\t"if a:\n\tb()\nc()"\n')[0]) == 1
    assert len(read("a.tsv", data, quoted=False)[0]) == 3
    assert read("a.tsv", 'id\ttext\n1\t"One.\nTwo."\n') == (["One.\nTwo."], "", [])


@pytest.mark.parametrize(
    ("wanted", "values", "cells"),
    [
        ("3", [3, 3.0, "3", [1, 3]], ["3", "3.0", " 3", "3e0"]),
        ("3.0", [3, 3.0], ["3", "3.00"]),
        ("0.1", [0.1], ["0.10"]),
        ("true", [True, "true"], ["True", "TRUE"]),
        ("3.10", ["3.10"], ["3.10"]),
    ],
)
def test_where_compares_values_not_spellings(read, wanted, values, cells):
    where = {"v": [wanted]}
    rows = [
        *({"text": "in", "v": v} for v in values),
        *({"text": "out", "v": v} for v in (1, None, False, "3.1", 30)),
    ]
    for name, data in ("a.jsonl", "\n".join(map(json.dumps, rows))), ("a.json", json.dumps(rows)):
        assert read(name, data, where=where)[0] == ["in"] * len(values)
    table = [*(f"in,{cell}" for cell in cells), *(f"out,{cell}" for cell in ("1", "", "03", "3.1"))]
    assert read("a.csv", "\n".join(["text,v", *table]), where=where)[0] == ["in"] * len(cells)


def test_where_reads_a_float32_column_as_it_was_typed(read):
    table = pa.table({"text": ["in", "out"], "v": pa.array([0.1, 0.2], pa.float32())})
    pq.write_table(table, parquet := io.BytesIO())
    assert read("a.parquet", parquet.getvalue(), where={"v": ["0.1"]})[0] == ["in"]


@pytest.mark.parametrize(("name", "data"), [("a.txt", "One."), ("a.json", '["One."]')])
def test_where_is_refused_for_text_without_fields(read, name, data):
    with pytest.raises(InputError, match="no field for `where`"):
        read(name, data, where={"lang": ["en"]})


def test_a_given_encoding_wins_and_utf8_is_never_taken_for_another(read):
    text = "Some text with a stray \0 \0 in it, and enough words to be plainly text. " * 3
    assert read("a.txt", text)[0] == [text]
    assert read("a.txt", "a\0b\0", encoding="utf-8")[0] == ["a\0b\0"]
    assert read("a.txt", "ÿþ!".encode("cp1252"), encoding="cp1252")[0] == ["ÿþ!"]


def test_chat_turns_keep_their_roles_beside_them_and_may_have_parts(read):
    turns = [{"role": "user", "content": [{"text": "Hi."}]}, {"role": "bot", "content": "Yes?"}]
    fields = {"text_field": "m.role", "more_fields": ("m.content.text",)}
    assert read("a.jsonl", json.dumps({"m": turns}), **fields)[0] == ["user\n\nHi.\n\nbot\n\nYes?"]


@pytest.mark.parametrize(
    ("names", "doubt"),
    [
        (["wiki.train.txt", "wiki.test.txt"], "named like test or validation data: wiki.test.txt"),
        (["a.txt", "b.dat"], "may be data, but would not be read: b.dat"),
        (["a.txt", *(f"{n}.png" for n in range(1100)), "b"], "would not be read: b"),
        (["train_times.txt", "test_plan.txt", "a.png", "get.sh"], None),
    ],
)
def test_an_archive_is_doubted_as_a_folder_is(read, names, doubt):
    said = read("a.tar", tar(dict.fromkeys(names, b"One.")))[1]
    assert doubt in said if doubt else "it holds" not in said

"""Chats, optional fields, maps and partition columns."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curating import write_records
from tokenmill.base.errors import TokenmillError
from tokenmill.readers.model import ReadOptions
from tokenmill.readers.reader import read_texts

TURNS = [{"role": "user", "content": "Where?"}, {"role": "bot", "content": "Here."}]
LISTS = {"role": ["user", "bot"], "content": ["Where?", "Here."]}


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "path"),
    [
        ({"messages": TURNS}, "messages."),
        ({"body": {"id": 1, "messages": TURNS}}, "body.messages."),
        ({"threads": [{"posts": TURNS[:1]}, {"posts": TURNS[1:]}]}, "threads.posts."),
        ({"messages": LISTS}, "messages."),
        ({"body": {"messages": LISTS}}, "body.messages."),
        (LISTS | {"id": 1}, ""),
    ],
)
def test_turns_keep_their_order_wherever_they_are(tmp_path, record, path, ending):
    file = write_records(tmp_path / f"a.{ending}", [record])
    if ending == "parquet":
        pq.write_table(pa.Table.from_pylist([record]), file)
    options = ReadOptions(f"{path}role", more_fields=(f"{path}content",))
    assert list(read_texts(str(file), options)) == ["user\n\nWhere?\n\nbot\n\nHere."]


def test_lists_that_are_no_turns_stay_whole(tmp_path):
    inner = {"id": 1, "lines": ["a", "b"], "tags": ["x", "y"]}
    file = write_records(tmp_path / "a.jsonl", [inner | {"page": inner}])
    for path in "", "page.":
        options = ReadOptions(f"{path}lines", more_fields=(f"{path}tags",))
        assert list(read_texts(str(file), options)) == ["a\n\nb\n\nx\n\ny"]


def test_a_field_may_be_absent_but_not_misspelled_or_renamed(curate, tmp_path):
    def chats(*fields):
        return curate(a={"files": "a", "text_field": fields})

    thinking = {"system": "Be kind.", "m": [TURNS[0] | {"thought": "Hm."}]}
    write_records(tmp_path / "a/0.jsonl", [thinking, {"m": TURNS}])
    write_records(tmp_path / "a/1.jsonl", [{"m": TURNS[:1]}, {"m": TURNS[1:]}])
    texts = ["Hm.\n\nWhere?", "Where?\n\nHere.", "Where?", "Here."]
    assert chats("m.thought", "m.content").kept(texts) == [0, 1, 2, 3]
    with pytest.raises(TokenmillError, match=r"no record has the field 'm\.thouhgt'"):
        chats("m.thouhgt", "m.content")
    with pytest.raises(
        TokenmillError, match=r"1\.jsonl: none of its records has the field 'system'"
    ):
        chats("system", "m.content")
    with pytest.raises(TokenmillError, match="line 1: there is no field 'value'"):
        chats("m.role", "m.value")


def test_a_parquet_map_is_read_like_an_object(curate, tmp_path):
    meta = pa.array([[("lang", "en")], [("lang", "de")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"text": ["One.", "Zwei."], "meta": meta}), tmp_path / "a.parquet")
    for asked in {"where": {"meta.lang": "de"}}, {"keep": {"meta.lang": {"in": "de"}}}:
        assert curate(a={"files": "a.parquet", **asked}).kept(["One.", "Zwei."]) == [1]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_folders_that_name_a_column_give_it(curate, tmp_path, ending):
    texts = ["One.", "Two.", "Drei."]
    for text, folder in zip(texts, ["en/year=2023", "en/year=2024", "de/year=2024"], strict=True):
        file = write_records(tmp_path / f"a/lang={folder}/0.{ending}", [{"text": text}])
        if ending == "parquet":
            pq.write_table(pa.table({"text": [text]}), file)
    curate(a={"files": "a", "where": {"lang": "en"}, "keep": {"year": {"min": 2024}}})
    assert curate.kept(texts) == [1]

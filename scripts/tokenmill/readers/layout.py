"""Tell what a file is, by its content first and by its name second."""

import codecs
import json
import re
from dataclasses import dataclass

from tokenmill.base.errors import InputError
from tokenmill.readers import streams
from tokenmill.readers.model import ReadOptions, damaged
from tokenmill.readers.names import format_by_name, is_compressed_name

COLUMNAR = ("parquet", "arrow")
MAGIC = {
    "parquet": re.compile(rb"PAR1[\x00-\x1f]"),
    "arrow": re.compile(rb"ARROW1\0\0|\xff\xff\xff\xff"),
    "zip": re.compile(rb"PK\x03\x04|PK\x05\x06"),
    "tar": re.compile(rb"(?s:.{257})ustar[\0 ][0 ]"),
}
DUMPS = {"wet": re.compile(r"warc/\d\.\d+\r?\n"), "wikiextractor": re.compile(r"<doc id=")}
# Text has next to none of these. UTF-16 that is read as UTF-8 has many, whatever its script.
CONTROLS = re.compile("[\0-\x08\x0e-\x19\x1c-\x1f]")
MOST_CONTROLS = 0.05


@dataclass(frozen=True)
class Layout:
    kind: str
    compression: str | None = None
    encoding: str | None = None  # What to convert from, unless the bytes can be used as they are.
    looks_like: str | None = None  # The format that a file read as plain text seems to be in.
    looks_foreign: bool = False  # Whether its first bytes are those of UTF-16 or UTF-32.


def sniff(
    place: str, name: str, chunks: streams.Chunks, options: ReadOptions
) -> tuple[Layout, streams.Chunks]:
    """The layout of the file `name`, and all its bytes, decompressed. Messages call it `place`."""
    head, chunks = streams.peek(chunks)
    if len(head) < 6 and is_compressed_name(name):
        raise damaged(place, f"it is truncated to {len(head)} bytes")
    if compression := streams.compression_of(head):
        head, chunks = streams.peek(streams.decompress(place, chunks, compression))
    if streams.compression_of(head):
        raise InputError(f"{place}: it is compressed twice. Unpack it once.")
    for kind, magic in MAGIC.items():
        if magic.match(head):
            return Layout(kind, compression), chunks
    detected = json.detect_encoding(head)
    encoding = codecs.lookup(options.encoding or detected).name.removesuffix("-sig")
    try:
        text = codecs.getincrementaldecoder(encoding)("replace").decode(head)
    except UnicodeError as error:
        raise streams.not_in(encoding, place, error) from None
    text = text.lstrip("\ufeff \t\r\n")
    named = options.format or format_by_name(name)
    dump = next((kind for kind, start in DUMPS.items() if start.match(text[:20].lower())), None)
    _refuse_impostors(place, text[:200].lower(), named, options)
    if named in ("text", "csv", "tsv", *DUMPS):
        kind = named
        if not options.encoding and _is_binary(text):
            raise InputError(
                f"{place}: read as {encoding}, it holds binary data, not text. Set `encoding`, "
                "such as utf-16-le, or `skip` the file."
            )
    else:
        may_start_badly = named == "json" and (compression or not is_compressed_name(name))
        kind = dump or _json_kind(place, text, named, bool(may_start_badly))
    # Old Mac programs end lines with a carriage return alone, and converting mends that too.
    as_it_is = encoding == "utf-8" and (b"\n" in head or b"\r" not in head.rstrip(b"\r"))
    looks_like = dump if kind == "text" and not options.format else None
    foreign = not detected.startswith("utf-8")
    return Layout(kind, compression, None if as_it_is else encoding, looks_like, foreign), chunks


def _is_binary(text: str) -> bool:
    start = text[:4096]
    return len(CONTROLS.findall(start)) > max(2, MOST_CONTROLS * len(start))


def _refuse_impostors(place: str, start: str, named: str | None, options: ReadOptions) -> None:
    if start.startswith("version https://git-lfs"):
        raise InputError(f"{place}: it is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if options.format != "text" and re.match(r"<!doctype html|<html[ >\r\n]", start):
        remedy = "; if it is a document, set `format: text`" if named == "text" else ""
        cause = "it is an HTML page, not data; a failed download often leaves one"
        raise damaged(place, cause + remedy)


def _spans_lines(text: str) -> bool:
    """Whether the first JSON object is spread over several lines."""
    if re.match(r'\{\s*[\r\n]\s*"', text):
        return True
    try:
        return "\n" in text[: json.JSONDecoder().raw_decode(text)[1]]
    except (ValueError, RecursionError):
        return False


def _json_kind(place: str, text: str, named: str | None, may_start_badly: bool) -> str:
    if named and text.startswith("<"):
        raise damaged(place, "it is an HTML or XML page; a failed download often leaves one")
    if text.startswith("["):
        return "array"
    if text.startswith("{"):
        return "objects" if _spans_lines(text) else "lines"
    # A first line that is no record can be dropped as bad, but "Not Found" in a .gz cannot.
    if may_start_badly and not re.search("[\0\ufffd]", text[:200]):
        return "lines"
    if named:
        raise damaged(place, f"it does not start as {named} data does, or has another `encoding`")
    raise InputError(f"{place}: its format is unknown. Set `format`, such as `format: text`.")

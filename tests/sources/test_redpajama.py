"""The RedPajama presets: their listings, mirrors and published checksums."""

import gzip
import json
import os
from collections import Counter
from pathlib import Path

import pytest

from hosts import V1, V2, Reply, mirror_redpajama, redpajama_sizes, sha256
from listing import RECORD, listed, names
from support import make_texts, prepare, source_documents
from tokenmill.base import web
from tokenmill.base.errors import TokenmillError, UsageError

pytestmark = pytest.mark.usefixtures("hub")


def test_common_crawl_files_that_share_a_name_stay_apart(host):
    mirror_redpajama(host, {n: size for n, size in redpajama_sizes().items() if "e_000" in n})
    found = listed(preset="redpajama/common_crawl", mirror=host.url)
    assert len({file.path for file in found.files}) == 50
    assert len({os.path.basename(file.path) for file in found.files}) == 10
    assert all(file.checksum == f"sha256:{sha256(file.name.encode())}" for file in found.files)
    host.requests.clear()
    moved = listed(preset="redpajama/common_crawl", mirror=f"{host.url}/elsewhere")
    assert [(f.path, f.stamp) for f in moved.files] == [(f.path, f.stamp) for f in found.files]
    assert moved.files[0].url == f"{host.url}/elsewhere/{found.files[0].name}"
    assert host.requests == []


def test_max_files_is_stable_spread_and_asks_only_about_its_own(host):
    mirror_redpajama(host, redpajama_sizes())
    source = {"preset": "redpajama/common_crawl", "mirror": host.url}
    many = names(**source, max_files=40)
    assert sum(request.method == "HEAD" for request in host.requests) == len(many) == 40
    assert len(Counter(name.split("/")[1] for name in many)) == 5
    Path("tokenmill.lock").unlink()
    mirror_redpajama(host, dict(reversed(redpajama_sizes().items())))
    assert set(names(**source, max_files=8)) < set(many)


def test_each_redpajama_domain_has_a_preset(host):
    sizes = redpajama_sizes()
    mirror_redpajama(host, sizes)
    counts = Counter(name.partition("/")[0] for name in sizes)
    assert (len(counts), counts.total()) == (6, 2083)
    for domain, count in counts.items():
        found = listed(preset=f"redpajama/{domain}", mirror=host.url, max_files=1)
        assert (found.available, found.files[0].size) == (count, sizes[found.files[0].name])


@pytest.mark.parametrize("spell", ["./{}".format, "/data/{}".format, lambda n: n.split("/", 1)[1]])
def test_checksums_are_found_however_their_paths_are_spelled(host, spell):
    files = {"common_crawl/2019/a.jsonl": b"1", "common_crawl/2020/a.jsonl": b"2"}
    mirror_redpajama(host, files, spell)
    found = listed(preset="redpajama/common_crawl", mirror=host.url)
    assert [f.checksum for f in found.files] == [f"sha256:{sha256(d)}" for d in files.values()]


def test_a_checksum_that_fits_two_files_is_given_to_neither(host):
    mirror_redpajama(host, {"common_crawl/2019/a.jsonl": b"1", "common_crawl/2020/a.jsonl": b"2"})
    host.put(f"{V1}/sha256/common_crawl_SHA256SUMS.txt", f"{sha256(b'1')}  a.jsonl".encode())
    found = listed(preset="redpajama/common_crawl", mirror=host.url)
    assert [file.checksum for file in found.files] == [None, None]
    assert "2 files have no published checksum" in found.notices[0]


def test_redpajama_v2_reads_raw_content_and_the_summary_shows_skips(host, tmp_path, model, encode):
    keys, texts = [f"2023-06/{n:04d}/en_head" for n in range(3)], make_texts(2)
    host.put(f"{V2}/listings/en-2023-06-head_middle.txt", "\n".join(keys).encode())
    for key, text in zip(keys[1:], texts, strict=True):
        record = json.dumps({"raw_content": text}).encode()
        host.put(f"{V2}/documents/{key}.json.gz", gzip.compress(record))
    source = {"preset": "redpajama-v2/en/2023-06", "mirror": host.url}
    with pytest.raises(TokenmillError, match=r"404 for .*0000/en_head\.json\.gz.*`skip`"):
        listed(**source)
    host.put(
        f"{V2}/urls/missing-documents.txt", f"{host.url}{V2}/documents/{keys[0]}.json.gz".encode()
    )
    (pinned := Path("tokenmill.lock")).rename("before")
    assert len(names(**source)) == 2
    Path("before").rename(pinned)
    source["skip"] = ["0000/en_head.json.gz"]
    summary = prepare(tmp_path, {"tokenizer": {"source": model}, "sources": {"v2": source}})
    assert source_documents(tmp_path, summary, "v2") == list(map(encode, texts))
    assert summary["sources"]["v2"]["skipped_files"] == [f"documents/{keys[0]}.json.gz"]


@pytest.mark.parametrize("listing", [b"", b"<html>Sign in</html>"])
def test_a_page_in_place_of_a_listing_is_not_pinned(host, listing):
    host.put(f"{V2}/listings/en-2023-06-head_middle.txt", listing)
    with pytest.raises(UsageError, match="Check the mirror"):
        listed(preset="redpajama-v2/en/2023-06", mirror=host.url)
    assert not Path("tokenmill.lock").exists()


def test_wrong_presets_say_what_to_do(host):
    with pytest.raises(UsageError, match=r"withdrawn.*Remove this source"):
        listed(preset="redpajama/book", mirror=host.url)
    with pytest.raises(UsageError, match="Did you mean 'redpajama/arxiv'"):
        listed(preset="redpajama/arxive", mirror=host.url)


def test_a_passing_fault_on_the_checksum_list_pins_nothing_without_checksums(host):
    mirror_redpajama(host, {"c4/a.jsonl": RECORD})
    sums = host.faults[f"{V1}/sha256/c4_SHA256SUMS.txt"]
    for faults in [Reply(522)] * web.ATTEMPTS, [Reply(525)]:
        sums += faults
        with pytest.raises(TokenmillError, match="HTTP 52"):
            listed(preset="redpajama/c4", mirror=host.url)
    sums += [Reply(status) for status in range(520, 525)]
    assert (
        listed(preset="redpajama/c4", mirror=host.url).files[0].checksum
        == f"sha256:{sha256(RECORD)}"
    )

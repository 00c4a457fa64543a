"""Text on which tokenizers are known to disagree, and a short way to shard it."""

import time
from contextlib import suppress

import psutil
from hypothesis import strategies as st

from support import BIN, read_shard, write_jsonl
from tokenmill.readers.model import Piece, ReadOptions
from tokenmill.tokenize.write import ShardJob, write_shard
from tokenmill.tokenizer.vocabulary import find_special_ids

FRAGMENTS = [
    *("<s>", "</s>", "<unk>", "<|endoftext|>", "<|im_start|>", "[SEP]", "<0x41>", "<pad>"),
    *("\0", " ", "   ", "\n", "\r\n", "\t", "\u00a0", "\u3000", "\u200d", "▁", "'s", "123"),
    *("e\u0301", "\u0323", "日本語", "中", "한", "👩‍👩‍👧", "🙂", "the", "The word", "a\u088f's"),
]
awkward_text = st.lists(
    st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"),
    max_size=20,
).map("".join)
awkward_texts = st.lists(awkward_text, min_size=1, max_size=8)


def shard_of(folder, texts, vocabulary, **settings):
    source = write_jsonl(folder / "a.jsonl", texts)
    special = find_special_ids(vocabulary, False, True)
    job = ShardJob([Piece(str(source))], ReadOptions(), vocabulary, special, **settings)
    return write_shard(job, folder / "a.npy"), read_shard(folder / "a.npy")


def busy_threads(path, tokenizer, threads):
    """How many threads, in all its processes, do real work for `tokenmill tokenize`."""
    words = [path, path.with_suffix(".npy"), "--tokenizer", tokenizer, "--threads", str(threads)]
    job, busy = psutil.Popen([BIN / "tokenmill", "tokenize", *words]), set()
    while job.poll() is None:
        with suppress(psutil.NoSuchProcess):
            found = [t for process in (job, *job.children()) for t in process.threads()]
            busy |= {thread.id for thread in found if thread.user_time + thread.system_time > 0.03}
        time.sleep(0.01)
    assert job.returncode == 0
    return len(busy)

"""Verify and count one shard. If it has no receipt, only its layout can be checked."""

from pathlib import Path

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import checksum, read_record
from tokenmill.formats.receipt import Receipt, receipt_path, sidecar_path
from tokenmill.formats.shard import Array, BadShard, Shard
from tokenmill.steps.records import CheckedShard

LENGTH_BINS = 33
MOST_IDS = 1 << 31


def _check_ledger(shard: Shard, receipt: Receipt) -> None:
    found = (shard.documents, len(shard.tokens))
    if found != (receipt.documents, receipt.tokens):
        raise BadShard(
            shard.path,
            f"it holds {found[0]:,} documents and {found[1]:,} tokens, but its receipt says "
            f"{receipt.documents:,} and {receipt.tokens:,}",
        )
    if receipt.records != receipt.documents + sum(receipt.dropped.values()):
        raise BadShard(shard.path, "its receipt's records are not its documents plus its drops")
    sidecar = sidecar_path(shard.path)
    if not sidecar.exists() or checksum(sidecar) != receipt.sidecar_checksum:
        raise BadShard(shard.path, f"its sidecar {sidecar.name} is missing or altered")


def _check_ids(
    path: Path, receipt: Receipt | None, first: int, lengths: Array, tokens: Array, limit: int
) -> None:
    ends = np.cumsum(lengths)
    limit = min(limit, receipt.vocab_size) if receipt else limit
    # Read as unsigned, a negative id is huge, so one comparison finds both faults.
    unsigned = tokens.view(tokens.dtype.str.replace("i", "u"))
    if len(tokens) and int(unsigned.max()) >= limit:
        at = int(np.argmax(unsigned >= limit))
        document = first + int(np.searchsorted(ends, at, side="right"))
        raise BadShard(path, f"document {document} has the id {tokens[at]}, outside the vocabulary")
    if receipt is None:
        return
    if not lengths.all():
        raise BadShard(path, f"document {first + int(np.argmin(lengths))} is empty")
    for role, mark, places in ("BOS", receipt.bos, ends - lengths), ("EOS", receipt.eos, ends - 1):
        if mark is not None and (wrong := tokens[places] != mark).any():
            raise BadShard(path, f"document {first + int(np.argmax(wrong))} lacks its {role}")


def verify_shard(
    path: Path, chunk_size: int, needs_receipt: bool = False, vocab_size: int = MOST_IDS
) -> CheckedShard:
    result = CheckedShard(str(path))
    documents, chunks = np.zeros((2, LENGTH_BINS), np.int64)
    try:
        shard = Shard(path)
        receipt = read_record(receipt_path(path), Receipt) if receipt_path(path).exists() else None
        if receipt:
            _check_ledger(shard, receipt)
        elif needs_receipt:
            raise BadShard(path, "its receipt is missing")
        for first, lengths, tokens in shard.blocks(receipt.checksum if receipt else None):
            _check_ids(path, receipt, first, lengths, tokens, vocab_size)
            bins = np.frexp(lengths)[1]
            documents += np.bincount(bins, minlength=LENGTH_BINS)
            np.add.at(chunks, bins, lengths // chunk_size)
    except TokenmillError as error:
        result.problem = str(error)
        return result
    if receipt:
        result.checksum, result.sidecar_checksum = receipt.checksum, receipt.sidecar_checksum
    result.documents, result.tokens = shard.documents, len(shard.tokens)
    result.chunks = int(chunks.sum())
    result.lengths = np.trim_zeros(documents, "b").tolist()
    result.chunks_by_length = chunks[: len(result.lengths)].tolist()
    return result

"""The job behind the rule train_tokenizer: a SentencePiece model of Llama's shape."""

import io
from collections.abc import Iterator

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import text_hash, write_bytes
from tokenmill.plan.model import Plan
from tokenmill.readers.reader import read_texts

FILES_PER_SOURCE = 64
PASSAGE = 2000  # SentencePiece's trainer slows down badly on texts of more characters.


def _passages(plan: Plan, name: str, size: int) -> Iterator[str]:
    """About `size` characters, from the starts of files spread over the source."""
    shards = [plan.shards[shard] for shard in plan.sources[name].shards]
    files = {file.name: file.path for shard in shards for file in shard.files}
    ranked = sorted(files, key=text_hash)
    for number, file in enumerate(ranked):
        allowance = size // min(FILES_PER_SOURCE, len(ranked) - number)
        # Bad records are left for the file's own shard to report.
        for text in read_texts(files[file], plan.sources[name].options, skip_faults=True):
            text = text[:allowance]
            yield from (text[at : at + PASSAGE] for at in range(0, len(text), PASSAGE))
            allowance, size = allowance - len(text), size - len(text)
            if allowance <= 0:
                break
        if size < PASSAGE:
            return


def train(plan: Plan) -> None:
    from sentencepiece import SentencePieceTrainer

    settings = plan.config.tokenizer.train
    assert settings is not None
    names = settings.sources or sorted(plan.sources)
    passages = [
        p for name in names for p in _passages(plan, name, settings.text_size // len(names))
    ]
    if not passages:
        raise TokenmillError(
            f"no text could be read from {', '.join(names)} to train a tokenizer on. "
            "Check `text_field`; `tokenmill tokenize FILE` explains a file's fault."
        )
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=iter(passages),
            model_writer=model,
            model_type=settings.model_type,
            vocab_size=settings.vocab_size,
            hard_vocab_limit=False,
            # Nothing is normalized away, so text survives a round trip and the fast engine applies.
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            max_sentence_length=4 * PASSAGE,
            num_threads=1,  # The trained model depends on the number of threads.
            minloglevel=2,
        )
    except RuntimeError as error:
        cause = str(error).rpartition("] ")[2].strip()
        raise TokenmillError(
            f"training the tokenizer failed: {cause} Change `vocab_size`."
        ) from None
    write_bytes(plan.tokenizer.path, model.getvalue())

"""What `tokenmill check` needs of a tokenizer: its size, its EOS, and a way back to text."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tokenmill.base.errors import notice
from tokenmill.tokenizer.load import load_stored, load_vocabulary
from tokenmill.tokenizer.reference import SentencePiece, Tokenizers, load_reference
from tokenmill.tokenizer.vocabulary import (
    SETTINGS,
    Vocabulary,
    find_special_ids,
    parse_settings,
    token_name,
)


@dataclass
class CheckTokenizer:
    vocabulary: Vocabulary
    size: int
    eos: int | None

    @cached_property
    def decoder(self) -> SentencePiece | Tokenizers:
        return load_reference(self.vocabulary)


def given_tokenizer(source: str, pattern: str | None, eos_token: str | None) -> CheckTokenizer:
    vocabulary = load_vocabulary(source, pattern=pattern)
    for text in vocabulary.notices:
        notice(text)
    special = find_special_ids(vocabulary, False, eos_token or False)
    ids = vocabulary.ids() | vocabulary.extra
    eos = special.eos if eos_token else ids.get(vocabulary.usual_name("eos", ids) or "")
    return CheckTokenizer(vocabulary, max(ids.values()) + 1, eos)


def own_tokenizer(folder: Path) -> CheckTokenizer:
    """A bundle's tokenizer. Its settings name the data's EOS, and any ids past the model's own."""
    vocabulary = load_stored(folder)
    config = folder / SETTINGS[0]
    settings = parse_settings(config, config.read_bytes()) if config.is_file() else {}
    added = settings.get("added_tokens_decoder", {})
    ids = {token_name(token) or "": int(id) for id, token in added.items()} | vocabulary.ids()
    name = token_name(settings.get("eos_token"))
    if name not in ids:
        name = vocabulary.usual_name("eos", ids)
    return CheckTokenizer(vocabulary, max(ids.values()) + 1, ids.get(name or ""))

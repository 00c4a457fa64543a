import io
import os

import pytest
import sentencepiece
from hypothesis import HealthCheck, settings

from curating import Curator
from support import VOCAB_SIZE, make_texts

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The path of a small SentencePiece model of Llama's shape. BOS is 1 and EOS is 2."""
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(make_texts(500)),
        model_writer=written,
        model_type="bpe",
        vocab_size=VOCAB_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.model"
    path.write_bytes(written.getvalue())
    return path


@pytest.fixture(scope="session")
def encode(model):
    """The reference ids of a text under `model`, with the default EOS."""
    processor = sentencepiece.SentencePieceProcessor(model_file=str(model))
    return lambda text: [*processor.encode(text), 2]


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Makes a script that stands in for one of SLURM's commands, and prints a fixed text."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def write(command, text, status=0):
        (folder / command).write_text(f"#!/bin/sh\ncat <<'END'\n{text}\nEND\nexit {status}\n")
        (folder / command).chmod(0o755)

    write("squeue", "")  # Snakemake's SLURM plugin does not load if it finds sinfo alone.
    return write


@pytest.fixture
def curate(tmp_path, model, encode):
    return Curator(tmp_path, model, encode)

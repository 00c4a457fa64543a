"""tokenmill.rows and tokenmill.Batches, without torch."""

import json
import pickle
import sys

import numpy as np
import psutil
import pytest

import tokenmill
from ordering import EOS, Mill, read_rows, source_of
from support import prepare, run
from tokenmill import Batches, TokenmillError
from tokenmill.loader import rows as loader

MIX = {"a": 0.7, "b": 0.3}
PHASES = [(40, MIX), (24, MIX, 16, "best-fit"), (12, MIX, 64, "best-fit")]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    mill, sample = Mill(tmp_path_factory.mktemp("rows")), {"holdout": {"valid": 0.1}}
    mill(PHASES, order={"drop": [{"samples": [5, 9]}]}, sample=sample | {"part_size": 600})
    return mill.bundle


def ids_of(row):
    return [int(row["input_ids"][0]), *row["labels"][row["labels"] != -100].tolist()]


def require_positions_restart(row):
    inputs, positions = row["input_ids"], row["position_ids"]
    assert {(array.dtype.name, len(array)) for array in row.values()} == {("int64", len(inputs))}
    real = min(len(ids_of(row)), len(inputs))
    wanted = [0]
    for id in inputs[: real - 1]:
        wanted.append(0 if id == EOS else wanted[-1] + 1)
    assert positions.tolist() == [*wanted, *range(len(inputs) - real)]


def test_rows_are_the_orders_with_padding_masked_and_positions_restarting(bundle):
    rows = tokenmill.rows(bundle)
    assert list(map(ids_of, rows)) == read_rows(bundle) and len(rows) == 72
    assert any(-100 in row["labels"] for row in rows)
    for row in rows:
        require_positions_restart(row)
    assert ids_of(rows[-1]) == ids_of(rows[np.int64(71)]) == ids_of(rows[70:][1])
    for index in 72, -73:
        with pytest.raises(IndexError):
            rows[index]


def test_changing_an_array_changes_no_other(bundle):
    rows = tokenmill.rows(bundle)
    for view in rows, rows.for_transformers():
        before = {name: array.copy() for name, array in view[0].items()}
        for name, array in view[0].items():
            assert (array == before[name]).all()
            array[:] = 7
        assert all((view[0][name] == before[name]).all() for name in before)


def test_one_shift_of_the_rows_for_transformers_gives_the_same_labels(bundle):
    rows = tokenmill.rows(bundle)
    theirs = pickle.loads(pickle.dumps(rows.for_transformers()))
    for row, wide in zip(rows, theirs, strict=True):
        assert wide["labels"].tolist() == [-100, *row["labels"]]
        assert wide["position_ids"].tolist() == [*row["position_ids"], 0]
        assert wide["input_ids"][:-1].tolist() == row["input_ids"].tolist()


@pytest.mark.parametrize("length", [None, 1, 7, 5000])
def test_valid_rows_predict_each_held_out_token_once(bundle, length):
    rows = pickle.loads(pickle.dumps(tokenmill.rows(bundle, "valid", length=length)))
    assert {len(row["labels"]) for row in rows} == {length or 16}
    documents = [ids.tolist() for ids in tokenmill.open(bundle, "valid")]
    wanted, labels = sum(documents, []), [id for row in rows for id in ids_of(row)[1:]]  # noqa: RUF017
    parts = json.loads((bundle / "data/splits.json").read_text())["splits"]["valid"]
    # Nothing predicts a file's first token.
    assert len(labels) == len(wanted) - len(parts)
    words = [id for id in labels if id != EOS]
    assert len(words) == len(set(words)) and set(words) <= set(wanted)
    sources = {part["source"] for part in parts}
    assert {source_of(ids_of(row)) for row in rows[: len(sources)]} == sources
    for row in rows:
        require_positions_restart(row)


def test_what_has_no_rows_is_refused(bundle, tmp_path):
    config = Mill(tmp_path).config(PHASES)
    del config["order"]
    prepare(tmp_path, config)
    with pytest.raises(TokenmillError, match="made without `order`"):
        tokenmill.rows(tmp_path / "results/t/bundle")
    with pytest.raises(TokenmillError, match="Did you mean 'valid'"):
        tokenmill.rows(bundle, "validation")
    with pytest.raises(TokenmillError, match="Omit `length`"):
        tokenmill.rows(bundle, length=8)


def test_it_is_sent_to_workers_by_path_and_imports_little(bundle):
    rows = tokenmill.rows(bundle)
    rows[0]
    assert len(pickle.dumps(rows)) < 500
    code = f"import sys, tokenmill; tokenmill.rows({str(bundle)!r})[0]; print(*sys.modules)"
    assert {"torch", "pyarrow", "snakemake"}.isdisjoint(
        run(sys.executable, "-c", code).stdout.split()
    )


def test_few_files_stay_open(bundle, monkeypatch):
    monkeypatch.setattr(loader, "MAPPED_SEGMENTS", 1)
    before, rows = psutil.Process().num_fds(), tokenmill.rows(bundle)
    assert len(list((bundle / "data/train").glob("*.bin"))) > 3
    assert list(map(ids_of, rows)) == read_rows(bundle)
    assert psutil.Process().num_fds() - before <= 8


def test_ranks_take_turns_and_resume_in_another_shape(bundle):
    rows = tokenmill.rows(bundle)
    ranks = [Batches(rows, 3, rank, 2) for rank in range(2)]
    assert [next(iter(batches)) for batches in ranks] == [[0, 1, 2], [3, 4, 5]]
    assert ranks[0].state_dict() == ranks[1].state_dict() == ranks[0].state_dict(6)
    assert len(list(ranks[0])) == len(ranks[0]) == 12  # A look at the first batch loses nothing.
    resumed = Batches(rows, 1, 2, 3)
    resumed.load_state_dict(json.loads(json.dumps(ranks[1].state_dict())))
    assert list(resumed) == [[row] for row in range(8, 72, 3)]
    assert list(Batches(rows, 5, 1, 2, start=60)) == [[65, 66, 67, 68, 69]]
    assert list(Batches(rows, 5, start=72)) == []


@pytest.mark.parametrize("shape", [(8, 0, 1), (1, 3, 8), (4, 0, 1, 2)])
def test_a_step_that_would_mix_two_lengths_fails_before_the_first(bundle, shape):
    with pytest.raises(TokenmillError, match="length changes at row 60"):
        next(iter(Batches(tokenmill.rows(bundle), *shape)))


@pytest.mark.parametrize("shape", [(0,), (1, 2, 2), (1, -1, 2), (1, 0, 1, 73), (1, 0, 1, -1)])
def test_impossible_shapes_are_refused(bundle, shape):
    with pytest.raises(TokenmillError):
        Batches(tokenmill.rows(bundle), *shape)


@pytest.mark.slow
def test_a_state_fits_any_order_with_the_same_past_and_no_other(tmp_path):
    mill, mix = Mill(tmp_path), {"a": 0.5, "b": 0.48, "c": 0.02}

    def batches(*arguments, **options):
        mill(*arguments, **options)
        return Batches(tokenmill.rows(mill.bundle), 1)

    state, first = batches([(200, mix)]).state_dict(200), mill.bundle
    batches([(300, mix)], sample={"part_size": 9000}).load_state_dict(state)
    batches([(200, mix), (20, MIX, 64)], order={"drop": [{"samples": [200, 204]}]}).load_state_dict(
        state
    )
    others = [{"sample": {"seed": 5}}, {"order": {"drop": [{"samples": [198, 199]}]}}]
    for options in others:
        with pytest.raises(TokenmillError, match="are not those that this state"):
            batches([(300, mix)], **options).load_state_dict(state)
    mill.add_file("c", "more", 5000)  # It has only 4 of the 200 rows.
    with pytest.raises(TokenmillError, match="are not those that this state"):
        batches([(300, mix)]).load_state_dict(state)
    kept = {"continue_from": {"bundle": str(first), "samples": 200}}
    batches([(300, mix)], order=kept).load_state_dict(state)


def test_shifted_labels_beside_a_hugging_face_model_get_a_notice(bundle, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers.modeling_utils", None)
    Batches(tokenmill.rows(bundle).for_transformers(), 1)
    assert not capsys.readouterr().err
    Batches(tokenmill.rows(bundle), 1)
    assert "shifts them again" in capsys.readouterr().err

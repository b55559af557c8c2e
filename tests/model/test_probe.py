"""A model file holds nobody's row, and nobody's id."""

from pathlib import Path

import numpy as np

import clickleaf
from clickleaf.data.batch import Batch


def test_a_model_keeps_no_real_row_and_no_id(log, tmp_path):
    heavy = log.index % 10 == 0
    people = log.assign(
        contact=np.where(heavy, "ada@example.org", "other"),
        viewer=np.where(heavy, "heavy-one", "v" + (log.index % 900).astype(str)),
        number=71_234_567 + 1009 * log.index,
    )
    model = clickleaf.train(people, "click")
    model.save(tmp_path / "model")
    stored = (tmp_path / "model").read_bytes()
    assert b"ada@example.org" not in stored
    assert b"heavy-one" not in stored
    assert np.isin(model.probe.numbers, people["number"]).sum() < 3
    real = Batch.concatenate(list(model.open(people).batches(model.schema)))
    assert not np.isin(model.probe.digests(), real.digests()).any()
    contact = model.schema.key_index("contact", "")
    assert np.isin(real.keys[contact], model.schema.key_columns[contact].level_keys).all()


def test_a_snapshot_of_format_1_drops_its_rows():
    model = clickleaf.load(Path(__file__).parents[1] / "fixtures/format-1/wide-deep.clickleaf")
    snapshot = model.snapshot()
    assert np.isin(snapshot.probe.digests(), model.probe.digests()).mean() < 0.1
    assert not snapshot.steady.last.learner.unfinished.rows

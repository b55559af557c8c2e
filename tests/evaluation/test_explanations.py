"""Why a row got its prediction."""

import numpy as np
import pytest
from helpers import timed

import clickleaf


def test_explanations_add_up_and_name_the_cause(cli, log, later, tmp_path):
    def extended(frame):
        return timed(frame).assign(tags=[["x", f"t{n % 3}"] for n in range(len(frame))], slot=1 + frame.index % 2)

    model, rows = clickleaf.train(extended(log), "click", time="time", position="slot"), extended(later[:20])
    explained = clickleaf.explain(model, rows, 20)
    np.testing.assert_allclose([row.p for row in explained], model.predict(rows))
    for row, price in zip(explained, rows["price"], strict=True):
        assert row.typical_logit + sum(part.logit for part in row.contributions) == pytest.approx(row.logit)
        assert next(part.logit for part in row.contributions if part.column == "price") < 0 or not price > 6
    assert np.mean([row.contributions[0].column in ("ad", "price", "site") for row in explained]) > 0.8
    assert any(f"ad = {rows['ad'][0]}" in text for rule in explained[0].rules for text in rule.conditions)
    model.save(tmp_path / "model")
    rows.to_parquet(tmp_path / "rows.parquet")
    assert "(a typical row)" in cli("explain", tmp_path / "model", tmp_path / "rows.parquet", "--rows", 1)[1]

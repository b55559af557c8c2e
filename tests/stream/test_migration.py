"""State folders of format 1, stopped with rows buffered, waiting, held and logged, and with trees regrowing.

Beside each is the status that format 1's own code reached from there.
"""

import json
import shutil
from pathlib import Path

import pytest

import clickleaf

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "format-1-stopped-streams.tar.gz"
COUNTS = "impressions", "positives", "late_clicks", "orphan_clicks", "waiting", "click_coverage", "event_time"


@pytest.mark.parametrize("kind", ["events", "joined"])
def test_a_stopped_stream_resumes_with_nothing_lost(kind, tmp_path, cli):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    state, expected = tmp_path / kind, json.loads((tmp_path / f"{kind}-resumed.json").read_text())
    sources = [tmp_path / "impressions.parquet", tmp_path / "clicks.parquet"]
    status = clickleaf.Stream("", *sources if kind == "events" else (tmp_path / "joined.parquet", None), state).run(
        True
    )
    assert [status[name] for name in COUNTS] == pytest.approx([expected[name] for name in COUNTS], abs=1e-3)
    assert status["log_loss"] == pytest.approx(expected["log_loss"], rel=0.01)
    assert clickleaf.load(state / "model.clickleaf").rows == expected["rows"]
    assert cli("state", "rollback", state, "--to", "2026-01-05 22:00")[0] == 0
    assert 2000 < clickleaf.load(state / "model.clickleaf").rows < expected["rows"]

"""Each command, as a user types it."""

import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import process, timed
from sklearn.metrics import roc_auc_score

import clickleaf


def test_train_says_what_it_took_columns_for_and_how_it_scored(cli, folder, tmp_path):
    status, out, _ = cli(
        "train", folder / "train.csv", "--label", "click", "--baseline", "true_p", "--out", tmp_path / "m"
    )
    assert status == 0
    assert "number and category" in out
    assert "held out" in out
    assert "against the baseline" in out
    status, out, _ = cli("train", folder / "train.csv", "--label", "click", "--out", tmp_path / "m", "--json")
    assert json.loads(out)["held_out"]["ne"] < 1
    assert (tmp_path / "m").read_bytes() == (folder / "model").read_bytes()


def test_dry_run(cli, log, tmp_path):
    timed(log).to_csv(tmp_path / "a.csv", index=False)
    arguments = "train", tmp_path / "a.csv", "--label", "click", "--time", "time", "--dry-run", "--out", tmp_path / "m"
    found = json.loads(cli(*arguments, "--json")[1])
    assert found["missing"]["price"] == log["price"].isna().mean()
    assert found["days"]["2026-03-02"] == {"rows": 1440, "click_rate": log["click"][:1440].mean()}
    assert "2026-03-03" in cli(*arguments)[1]
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize("name", [None, "p.csv", "p.tsv.gz", "p.parquet", "p.jsonl"])
def test_predict_writes_what_python_returns(name, cli, folder, later, tmp_path):
    status, out, _ = cli(
        "predict",
        folder / "model",
        folder / "test.csv",
        "--columns",
        "ad",
        *(["--out", tmp_path / name] if name else []),
    )
    readers = {
        ".parquet": pd.read_parquet,
        ".jsonl": lambda p: pd.read_json(p, lines=True),
        ".gz": pd.read_table,
        ".csv": pd.read_csv,
    }
    written = readers[(tmp_path / name).suffix](tmp_path / name) if name else pd.read_csv(io.StringIO(out))
    assert status == 0
    assert written["ad"].tolist() == later["ad"].tolist()
    np.testing.assert_allclose(written["p"], clickleaf.load(folder / "model").predict(later), rtol=1e-9)


def test_users_text_stays_text(cli, folder, later, tmp_path):
    later[:4].assign(ad=["=1+2", "@cmd", "-5", "a\x1b[2J"]).to_csv(tmp_path / "a.csv", index=False)
    out = cli("predict", folder / "model", tmp_path / "a.csv", "--columns", "ad")[1]
    assert pd.read_csv(io.StringIO(out))["ad"].tolist()[:3] == ["'=1+2", "'@cmd", "-5"]
    assert "\x1b" not in cli("evaluate", folder / "model", tmp_path / "a.csv", "--by", "ad")[1]


def test_evaluate_update_inspect_and_snapshot(cli, folder, tmp_path):
    scores = json.loads(cli("evaluate", folder / "model", folder / "test.csv", "--json")[1])
    assert set(scores) == {"rows", "log_loss", "ne", "calibration", "auc"}
    assert "training data" in process("evaluate", folder / "model", folder / "train.csv").stderr
    assert cli("update", folder / "model", folder / "test.csv", "--out", tmp_path / "m")[0] == 0
    assert cli("update", tmp_path / "m", folder / "test.csv", "--out", tmp_path / "m")[0] == 2
    assert json.loads(cli("inspect", tmp_path / "m", "--json")[1])["files"] == ["train.csv", "test.csv"]
    assert "importance" in cli("inspect", tmp_path / "m")[1]
    assert "ad_impact" in cli("inspect", tmp_path / "m", "--variables")[1]
    assert cli("inspect", tmp_path / "m", "--config")[1] == 'label = "click"\n'
    assert cli("snapshot", tmp_path / "m", "--out", tmp_path / "s")[0] == 0
    assert cli("update", tmp_path / "s", folder / "test.csv", "--out", tmp_path / "m")[0] == 2


def test_transform_gives_training_rows_a_cross_frame(cli, log, tmp_path):
    log.assign(user=[f"u{n // 2}" for n in range(len(log))]).to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "c.toml").write_text('crosses = [["user", "site"]]')
    cli("train", tmp_path / "a.csv", "--label", "click", "--config", tmp_path / "c.toml", "--out", tmp_path / "m")
    assert (
        cli(
            "transform",
            tmp_path / "m",
            tmp_path / "a.csv",
            "--no-prune",
            "--columns",
            "click",
            "--out",
            tmp_path / "t.parquet",
        )[0]
        == 0
    )
    treated = pd.read_parquet(tmp_path / "t.parquet")
    assert not treated.isna().any(axis=None)
    assert treated["leaf_0"].nunique() > 1
    assert (
        roc_auc_score(log["click"], treated["site*user_impact"])
        < 0.55
        < roc_auc_score(log["click"], treated["ad_impact"])
    )


def test_bad_input_exits_2_and_leaves_outputs_alone(cli, folder, tmp_path):
    (tmp_path / "bad.csv").write_text((folder / "test.csv").read_text() + "1,a,100,oops,1,0.5\n")
    (tmp_path / "old.csv").write_text("old")
    for arguments in (
        ("train", tmp_path / "bad.csv", "--label", "click"),
        ("predict", folder / "model", tmp_path / "bad.csv"),
    ):
        status, _, error = cli(*arguments, "--out", tmp_path / "old.csv")
        assert status == 2
        assert "bad.csv, line 3002, column 'price': 'oops'" in error
    assert cli("predict", folder / "model", tmp_path / "old.csv", "--out", tmp_path / "old.csv")[0] == 2
    assert cli("predict", folder / "test.csv", folder / "test.csv")[0] == 2
    assert {path.name: len(path.read_text()) for path in tmp_path.iterdir()}["old.csv"] == 3
    assert len(list(tmp_path.iterdir())) == 2


def test_classes_and_uncertainty(cli, folder, tmp_path):
    cli("train", folder / "train.csv", "--label", "site", "--learner", "hierarchical-softmax", "--out", tmp_path / "m")
    assert cli("predict", tmp_path / "m", folder / "test.csv", "--top", 2)[1].startswith("class,p,class_2,p_2\n10")
    assert "top_5_accuracy" in cli("evaluate", tmp_path / "m", folder / "test.csv")[1]
    cli("train", folder / "train.csv", "--label", "click", "--learner", "bopr", "--out", tmp_path / "m")
    assert cli("predict", tmp_path / "m", folder / "test.csv", "--uncertainty")[1].startswith("p,p_std\n")


def test_simulate_demo_and_pagerank(cli, tmp_path):
    assert cli("simulate", "--rows", 5000, "--out", tmp_path / "a.csv")[0] == 0
    assert cli("simulate", "--rows", 5000, "--events", tmp_path / "events")[0] == 0
    log = pd.read_csv(tmp_path / "a.csv")
    assert list(log)[:3] == ["time", "click", "true_p"]
    assert len(pd.read_parquet(tmp_path / "events/clicks.parquet")) == log["click"].sum()
    demo = json.loads(cli("demo", "--rows", 60_000, "--json")[1])
    assert demo["best_possible"]["ne"] < demo["model"]["ne"]
    (tmp_path / "edges.csv").write_text("1,2\n3,2\n")
    assert cli("pagerank", tmp_path / "edges.csv")[1].startswith("node,rank\n2,0.57")


def test_stdin_and_a_closed_pipe(folder, tmp_path):
    text = (folder / "train.csv").read_text()
    assert (
        process("train", "-", "--label", "click", "--recipe", "online", "--out", tmp_path / "m", input=text).returncode
        == 0
    )
    assert len(process("predict", tmp_path / "m", "-", input=text).stdout.split()) == 6001
    command = [sys.executable, "-m", "clickleaf", "predict", tmp_path / "m", folder / "train.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert child.stderr.read() == b""


def test_the_program_itself_trains_on_a_period_of_a_parquet_file(log, tmp_path):
    timed(log).to_parquet(tmp_path / "log.parquet")
    until = timed(log)["time"].iloc[3000].isoformat()
    options = "--label", "click", "--time", "time", "--until", until, "--trees", 5, "--out", tmp_path / "model"
    process("train", tmp_path / "log.parquet", *options)
    assert clickleaf.load(tmp_path / "model").rows == 3000

"""Logs that nothing was tuned for, through each interface and format, beside default LightGBM with pandas."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from default_model import compare_losses
from harness import CLICKLEAF, HERE, fastest, main, peer, ratio, report, run, scratch
from peers.pandas_lightgbm import read

import clickleaf
from clickleaf.metrics import logit, sigmoid

FOLDER = scratch() / "shapes"
OURS, THEIRS, OUT = FOLDER / "model", FOLDER / "peer.pickle", FOLDER / "p.parquet"


def make(rows: int, numbers: int, ids: list[int], rate: float = 0.1, padding: int = 0) -> pd.DataFrame:
    """Ever weaker columns, with a few products and thresholds among the numbers. `ids` are categories' sizes."""
    random = np.random.default_rng(0)
    x = random.normal(size=(numbers, rows)).astype(np.float32).round(3)
    effect = 0.5 * x[0] * x[1] + 0.6 * (x[1] > 1) + (0.5 / np.arange(1, numbers + 1)) @ np.sin(x * 1.5)
    columns = {f"x{n}": values for n, values in enumerate(x)}
    for n, size in enumerate(ids):
        codes = random.integers(0, size, rows)
        effect += 0.6 / (n + 1) * random.normal(size=size)[codes]
        columns[f"c{n}"] = "/path" * padding + "v" + pd.Series(codes).astype(str)
    p = sigmoid(logit(rate) + effect - effect.var() / 2)
    return pd.DataFrame(columns | {"click": (random.random(rows) < p).astype(np.int8)})


SHAPES: dict[str, Callable[[], pd.DataFrame]] = {
    "1,000 rows": partial(make, 21_000, 5, [5, 30]),
    "100,000 rows": partial(make, 110_000, 12, [10, 50, 300, 2000, 20_000]),
    "500 columns": partial(make, 55_000, 400, [20, 2000] * 50),
    "300 numbers": partial(make, 220_000, 300, []),
    "1 KB values": partial(make, 220_000, 5, [50, 5000, 100_000], padding=200),
    "all numbers": partial(make, 1_100_000, 30, []),
    "10M ids": partial(make, 12_000_000, 2, [100, 70_000_000]),
    "0.05% clicks": partial(make, 3_300_000, 5, [10, 300, 20_000], 0.0005),
    "1,000 files": partial(make, 220_000, 5, [10, 300, 20_000]),
}


def files_of(shape: str) -> tuple[Path, Path]:
    train, test = FOLDER / f"{shape}.csv", FOLDER / f"{shape} test.csv"
    if not test.exists():
        FOLDER.mkdir(exist_ok=True)
        frame = SHAPES[shape]()
        cut = 1000 if shape == "1,000 rows" else len(frame) * 10 // 11
        if shape == "1,000 files":
            train.mkdir(exist_ok=True)
            for start in range(0, cut, cut // 1000):
                write(frame[start : start + cut // 1000], train / f"{start:07d}.csv")
        else:
            write(frame[:cut], train)
        write(frame[cut:], test)
    return train, test


def write(frame: pd.DataFrame, path: Path) -> None:
    import pyarrow as pa

    from clickleaf.data.writers import write_tables

    write_tables(map(pa.table, pa.table(frame).to_batches(100_000)), path)


def both_trained(shape: str) -> tuple[float, float]:
    train, _ = files_of(shape)
    theirs = run(*peer("pandas_lightgbm", "train", train, THEIRS))
    return theirs.seconds, run(*CLICKLEAF, "train", train, "--label", "click", "--out", OURS).seconds


def both_predict(path: Path) -> tuple[float, float]:
    theirs = run(*peer("pandas_lightgbm", "predict", THEIRS, path, OUT))
    return theirs.seconds, run(*CLICKLEAF, "predict", OURS, path, "--out", OUT).seconds


def shapes() -> None:
    both_trained("1,000 rows")  # so that no figure includes compiling
    for shape in [shape for shape in SHAPES if shape in sys.argv] or SHAPES:
        ratio(f"{shape}, `train`", *both_trained(shape), ">= 1")
        ratio(f"{shape}, `predict`", *both_predict(files_of(shape)[0]), ">= 3")
        if not (parquet := FOLDER / f"{shape}.parquet").exists():
            write(read(str(files_of(shape)[0])), parquet)
        ratio(f"{shape}, `predict` of Parquet", *both_predict(parquet), ">= 3")
        rows, model, lightgbm = read(str(files_of(shape)[1])), clickleaf.load(OURS), pickle.loads(THEIRS.read_bytes())
        clicks = rows.pop("click")
        compare_losses(f"{shape}, log loss over LightGBM's", model.predict(rows), lightgbm.predict(rows, 2), clicks)


def interfaces() -> None:
    from clickleaf.sklearn import ClickClassifier

    both_trained("1,000 files")
    frame, lightgbm = make(2_000_000, 5, [10, 300, 20_000]), pickle.loads(THEIRS.read_bytes())
    model, features = clickleaf.load(OURS), frame.drop(columns="click")
    estimator = ClickClassifier().fit(features[:200_000], frame["click"][:200_000])
    for count in (1, 1000, len(frame)):
        rows = features[:count]
        theirs = fastest(partial(lightgbm.predict, rows, 2))
        ratio(f"{count:,} rows, a pandas frame", theirs, fastest(partial(model.predict, rows)), ">= 1")
        ratio(f"{count:,} rows, scikit-learn", theirs, fastest(partial(estimator.predict_proba, rows)), ">= 1")
        records = rows[:100_000].to_dict("records")
        theirs = fastest(lambda records=records: lightgbm.predict(pd.DataFrame(records), 2))
        ratio(f"{len(records):,} rows, dicts", theirs, fastest(partial(model.predict, records)), ">= 1")
        for extension in ("csv", "csv.gz", "parquet", "jsonl"):
            write(frame[:count], path := FOLDER / f"rows.{extension}")
            ratio(f"{count:,} rows, `predict` of {extension}", *both_predict(path), ">= 1")


def sparse_text() -> None:
    from learners import VW_BINARY, shorter_log
    from online import as_vw

    csv, _, libffm = shorter_log()
    theirs = run(*VW_BINARY, "-b", 22, "-d", as_vw(csv)).seconds
    for path in (as_vw(csv), libffm):
        ours = run(*CLICKLEAF, "train", path, "--recipe", "online", "--out", OURS, repeats=2).seconds
        ratio(
            f"2M rows of {path.suffix} text, one online pass: Vowpal Wabbit",
            theirs,
            ours,
            ">= 2.5" if path != libffm else ">= 1",
        )


def starting() -> None:
    report("`clickleaf --help`, s", run(*CLICKLEAF, "--help", repeats=3).seconds)
    train, test = files_of("1,000 files")
    with tempfile.TemporaryDirectory() as cache:
        empty = "env", f"NUMBA_CACHE_DIR={cache}", *CLICKLEAF
        first, second = (run(*empty, "train", train, "--label", "click", "--out", OURS).seconds for _ in range(2))
        report("The first `train` after install: seconds more than the second", first - second)
        report("The first `predict` after that, s", run(*empty, "predict", OURS, test, "--out", OUT).seconds)


def without_avx512() -> None:
    os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"] = "haswell", ""
    for _ in range(2):  # the first run compiles
        output = run(
            "sh", "-c", '"$@" || true', "sh", sys.executable, HERE / "shapes.py", "shapes", "all numbers"
        ).output
    print("".join(f"Without AVX-512: {line}\n" for line in output.splitlines()), end="")


if __name__ == "__main__":
    main(shapes, interfaces, sparse_text, starting, without_avx512)

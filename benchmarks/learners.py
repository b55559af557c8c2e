"""One pass of each learner, from text to saved model on two cores, beside its peers at equal size."""

from pathlib import Path

import numpy as np
import pandas as pd
from harness import CLICKLEAF, fastest, main, peer, ratio, report, run, scratch
from logs import NAMESPACES, simulated, tokens, vw_lines
from online import as_vw, wide_log
from peers.vw import VW

import clickleaf

MODEL = scratch() / "learner.model"
VW_BINARY = (*VW, "--quiet", "--loss_function", "logistic", "-f", MODEL)
ROWS = 2_000_000


def ours(log: Path, learner: str, *options: object) -> float:
    flags = "--label", "click", "--recipe", "online", "--learner", learner, "--out", MODEL
    return run(*CLICKLEAF, "train", log, *flags, *options, repeats=2).seconds


def shorter_log() -> tuple[Path, Path, Path]:
    """The same rows as CSV, as Vowpal Wabbit text with a namespace for each field, and as libffm."""
    csv, _ = simulated("short.csv", ROWS, 100_000, drop=("time", "true_p"), extra_columns=26)
    fielded, libffm = csv.with_suffix(".fields.vw"), csv.with_suffix(".libffm")
    if not libffm.exists():
        with fielded.open("w") as vw_file, libffm.open("w") as ffm_file:
            for frame in pd.read_csv(csv, chunksize=250_000):
                clicks = frame.pop("click")
                vw_file.write(vw_lines(frame, 2 * clicks - 1, namespace_each=True))
                line = clicks.astype(str)
                for field, (_, values) in enumerate(tokens(frame).items()):
                    index = (pd.util.hash_pandas_object(values, index=False) + field * 7919) % 2**18
                    line += (f" {field}:" + index.astype(str) + ":1").where(values.notna(), "")
                ffm_file.write("\n".join(line) + "\n")
    return csv, fielded, libffm


def ftrl() -> None:
    log, _ = wide_log()
    theirs = run(*VW_BINARY, "--ftrl", "--l1", 1, "--l2", 1, "-b", 22, "-d", as_vw(log), repeats=2).seconds
    ratio("FTRL, 5M rows: vw --ftrl", theirs, ours(log, "ftrl"), ">= 2.5")


def x_learn(kind: str, factors: int, log: Path) -> float:
    log.with_name(log.name + ".bin").unlink(missing_ok=True)  # its cache of an earlier run's parsing
    return run(*peer("x_learn", kind, factors, log, MODEL)).seconds


def slow_vw(*options: object) -> float:
    """All rows would take it many minutes, so its time for them is scaled up from the first fortieth."""
    start_up, part = (run(*VW_BINARY, *options, "--examples", rows).seconds for rows in (1, ROWS // 40))
    return start_up + 40 * (part - start_up)


def fm() -> None:
    csv, _, libffm = shorter_log()
    mine = ours(csv, "fm")
    ratio(
        "FM, 8 factors, 2M rows: vw --lrq, scaled up", slow_vw("--lrq", "aa8", "-b", 22, "-d", as_vw(csv)), mine, ">= 2"
    )
    ratio("FM, 8 factors, 2M rows: xLearn", x_learn("fm", 8, libffm), mine, ">= 2")


def ffm() -> None:
    csv, fielded, libffm = shorter_log()
    mine = ours(csv, "ffm")
    theirs = slow_vw("--lrqfa", f"{NAMESPACES[:39]}4", "-b", 24, "-d", fielded)
    ratio("FFM, 4 factors, 2M rows: vw --lrqfa, scaled up", theirs, mine, ">= 2")
    ratio("FFM, 4 factors, 2M rows: xLearn", x_learn("ffm", 4, libffm), mine, ">= 2")


def wide_deep() -> None:
    csv, _, _ = shorter_log()
    frame = pd.read_csv(csv, nrows=100_000)
    clicks = frame.pop("click").to_numpy()
    hashes = np.stack([pd.util.hash_pandas_object(v, index=False) % 2**32 for _, v in tokens(frame).items()], axis=1)
    dense = np.arcsinh(frame.select_dtypes("number").fillna(0).to_numpy(np.float32))
    np.savez(inputs := scratch() / "hashed.npz", hashes=hashes, dense=dense, clicks=clicks)
    theirs = float(run(*peer("torch_wide_deep", inputs)).output) / len(frame)
    ratio("Wide & Deep, a row: PyTorch's loop alone", 1e6 * theirs, 1e6 * ours(csv, "wide-deep") / ROWS, ">= 3", "µs")


def many_classes() -> None:
    random, rows, classes = np.random.default_rng(0), 1_000_000, 10_000
    label = np.concatenate([np.arange(classes), (classes ** random.random(rows - classes)).astype(int)])
    random.shuffle(label)
    hints = {
        f"hint{n}": np.where(random.random(rows) < 0.5, label // 2**n, random.integers(0, 5000, rows))
        for n in range(10)
    }
    frame = pd.DataFrame({name: "v" + pd.Series(values).astype(str) for name, values in hints.items()})
    csv, text = scratch() / "classes.csv", scratch() / "classes.vw"
    frame.assign(click=label).to_csv(csv, index=False)
    text.write_text(vw_lines(frame, pd.Series(label)))
    theirs = run(*VW, "--quiet", "--loss_function", "logistic", "--plt", classes, "-b", 24, "-d", text, "-f", MODEL)
    ratio(
        "Hierarchical softmax, 10,000 classes: vw --plt",
        theirs.seconds,
        ours(csv, "hierarchical-softmax", "--bits", 24),
        ">= 2",
    )

    one_each = frame.assign(click=label).drop_duplicates("click")
    seconds = {}
    for learner, count in (("softmax", 10_000), ("hierarchical-softmax", 200_000)):
        model = clickleaf.train(one_each, "click", learner=learner, bits=24, passes=1, rate=0.3)
        more = frame[:count].assign(click=label[:count])
        seconds[learner] = 1e6 * fastest(lambda model=model, more=more: model.update(more)) / count
    ratio("Hierarchical softmax, `update`, a row: flat softmax", *seconds.values(), ">= 50", "µs")
    report(
        "Hierarchical softmax: largest error of a row's sum",
        np.abs(model.predict(frame[:200]).sum(1) - 1).max(),
        "< 1e-9",
    )


if __name__ == "__main__":
    main(ftrl, fm, ffm, wide_deep, many_classes)

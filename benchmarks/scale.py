"""Logs larger than memory, and a cluster of two workers beside one machine."""

import filecmp
import json
import tempfile
import time
from pathlib import Path

import pandas as pd
from default_model import compare_losses, trained, trained_lightgbm
from harness import CLICKLEAF, main, ratio, report, run, scratch
from logs import PUBLIC, simulated, with_clock

import clickleaf

FLAGS = "--label", "click", "--time", "time"


def long_log(millions: int) -> tuple[Path, Path]:
    return simulated(f"{millions}m.parquet", millions * 10**6, 500_000, extra_columns=26)


def excess_loss(model: object, test: Path) -> float:
    """Over that of the true probabilities. Each log has its own test rows, and this takes their luck out."""
    return clickleaf.evaluate(model, test, baseline="true_p").baseline.log_loss_difference.estimate


def tenfold() -> None:
    found = []
    for train, test in map(long_log, (2, 20)):
        model, finished = trained(train, *FLAGS, repeats=1)
        found.append((finished.seconds, finished.gigabytes, excess_loss(model, test)))
    seconds, gigabytes, losses = zip(*found, strict=True)
    report("20M rows over 2M: time", seconds[1] / seconds[0], "<= 11", "{:.0f} s and {:.0f} s".format(*seconds))
    report("20M rows: peak memory, GB", gigabytes[1], "< 3", f"{gigabytes[0]:.2f} at 2M")
    report(
        "20M rows over 2M: log loss above the truth's", losses[1] / losses[0], "< 1", "{:.5f}, {:.5f}".format(*losses)
    )


def beside_lightgbm() -> None:
    train, test = long_log(5)
    (model, ours), (lightgbm, theirs) = trained(train, *FLAGS, repeats=1), trained_lightgbm(train)
    rows = pd.read_parquet(test)
    features = with_clock(rows.drop(columns=["click", "true_p"]), "time")
    ratio("5M rows of 39 fields, training: LightGBM with pandas", theirs.seconds, ours.seconds, ">= 3")
    ratio("The same, peak memory", theirs.gigabytes, ours.gigabytes, ">= 3", "GB")
    compare_losses(
        "The same, log loss over LightGBM's", model.predict(rows), lightgbm.predict(features, 2), rows["click"]
    )


def same_results() -> None:
    for name in ("criteo", "flights"):
        log, losses, outs = PUBLIC[name], [], [scratch() / f"p{n}.csv" for n in (0, 1)]
        for cluster in ((), ("--cluster", "local:2")):
            model = trained(log.path("train"), *log.flags, *cluster, repeats=1)[0]
            losses.append(clickleaf.evaluate(model, log.path("test")).log_loss)
        report(f"{name}: two workers' log loss over one machine's", losses[1] / losses[0], "<= 1.003")
        for out, cluster in zip(outs, ((), ("--cluster", "local:2")), strict=True):
            run(*CLICKLEAF, "predict", scratch() / "default.model", log.path("test"), "--out", out, *cluster)
        report(f"{name}: files of predictions that differ", not filecmp.cmp(*outs, shallow=False), "<= 0")


def two_workers() -> None:
    train, test = long_log(20)
    model = scratch() / "default.model"
    jobs = {"train": ("train", train, *FLAGS, "--out", model), "evaluate": ("evaluate", model, train)}
    for name, job in jobs.items():
        seconds, losses = [], []
        for workers in (1, 2):
            seconds.append(run(*CLICKLEAF, *job, "--cluster", f"local:{workers}", "--threads", 1).seconds)
            losses.append(json.loads(run(*CLICKLEAF, "evaluate", model, test, "--json").output)["log_loss"])
        ratio(f"`{name}`, two single-thread workers: one", *seconds, ">= 1.6")
        if name == "train":
            report("The same, two workers' log loss over one's", losses[1] / losses[0], "<= 1.003")


def costs() -> None:
    """What an impression of 39 fields costs each part of a fleet. docs/production.md sizes one from these."""
    import confluent_kafka
    from live import traffic

    from clickleaf.join.topics import TopicJoiner

    frame, model = traffic.simulate(500_000, days=0.25, extra_columns=26), scratch() / "default.model"
    shown, clicked = map(traffic.messages, traffic.events_of(frame[:20_000]))
    report("An impression as JSON, bytes", sum(map(len, shown)) / len(shown))
    cluster = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
    broker = next(iter(cluster.list_topics(timeout=10).brokers.values()))
    for topic, messages in (("shown", shown), ("clicked", clicked)):
        for message in messages:
            cluster.produce(topic, message, json.loads(message)["request_id"])
    cluster.flush()
    for out in ("warm", "timed"):
        topics = [f"kafka://{broker.host}:{broker.port}/{topic}" for topic in ("shown", "clicked", out)]
        start = time.process_time()
        joined = TopicJoiner(*topics[:2], "10m", topics[2]).run(until_end=True, complete=True)["impressions"]
    report("A joiner, with the broker in its process: CPU µs a row", 1e6 * (time.process_time() - start) / joined)

    events = scratch() / "joined.jsonl"
    events.write_bytes(b"\n".join(traffic.messages(frame[100_000:])))
    for recipe in ("auto", "online"):
        clickleaf.train(frame[:100_000], "click", time="time", label_delay="10m", recipe=recipe).save(model)
        with tempfile.TemporaryDirectory() as state:
            finished = run(*CLICKLEAF, "stream", model, "--joined", events, "--state", state, "--until-end")
            kept = sum(path.stat().st_size for path in Path(state).glob("kept/joined*"))
        detail = f"logging {kept / 400_000:.0f} bytes a row"
        report(f"The trainer on JSON, --recipe {recipe}: µs a row", 1e6 * finished.seconds / 400_000, "", detail)


if __name__ == "__main__":
    main(tenfold, beside_lightgbm, same_results, two_workers, costs)

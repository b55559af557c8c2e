"""Files of each format version, which every later version must open. Run this to add the current one."""

import shutil
import tempfile
from pathlib import Path

import traffic

import clickleaf
from clickleaf.learners import LEARNERS
from clickleaf.model.file import FORMAT_VERSION

FOLDER = Path(__file__).parent / "fixtures"


def write(folder):
    frame = traffic.simulate(6000, days=0.2, click_rate=0.3, users=50, ads=10)
    frame = frame[["request_id", "time", "click", "click_delay", "ad", "age", "price", "device", "position"]]
    past, rows = frame[:5000], frame[5600:]
    options = {"label": "click", "time": "time", "bits": 8, "hidden": [4]}
    models = {name: clickleaf.train(past, **options, recipe="online", learner=name) for name in LEARNERS}
    models["fresh"] = clickleaf.train(
        past[:1500], **options, trees=3, label_delay="10m", position="position", auto_crosses=1
    )
    folder.mkdir(parents=True)
    for name, model in models.items():
        model.save(folder / f"{name}.clickleaf")
    with tempfile.TemporaryDirectory() as events:
        sources = traffic.write_events(Path(events), frame[5000:5600], rows["time"].min())
        clickleaf.Stream(folder / "fresh.clickleaf", *sources, folder / "state").run(until_end=True)
    shutil.rmtree(folder / "state/commands")
    models["state/model"] = clickleaf.load(folder / "state/model.clickleaf")
    predictions = {f"p {name}": model.predict(rows).reshape(len(rows), -1)[:, -1] for name, model in models.items()}
    rows.assign(**predictions).to_parquet(folder / "rows.parquet")


if __name__ == "__main__":
    write(FOLDER / f"format-{FORMAT_VERSION}")

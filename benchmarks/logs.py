"""The public and simulated logs, as clickleaf and as each peer takes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import data_folder, scratch

CRITEO_COLUMNS = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


@dataclass(frozen=True)
class PublicLog:
    name: str
    extension: str
    options: dict[str, Any]

    def path(self, part: str) -> Path:
        return data_folder() / self.name / f"{part}.{self.extension}"

    @property
    def flags(self) -> list[str]:
        return [word for name, value in self.options.items() for word in (f"--{name}", value)]

    def frame(self, part: str) -> pd.DataFrame:
        if self.name != "criteo":
            return pd.read_csv(self.path(part))
        return pd.read_csv(
            self.path(part), sep="\t", names=CRITEO_COLUMNS, dtype=dict.fromkeys(CRITEO_COLUMNS[14:], str)
        )

    def for_peers(self, part: str) -> tuple[pd.DataFrame, pd.Series, list[str]]:
        """Features, labels and the categorical columns. Peers are told the types, and get hour and weekday."""
        frame = self.frame(part)
        labels = frame.pop(self.options.get("label", "label"))
        frame = with_clock(frame, self.options.get("time")).drop(columns=self.options.get("ignore", []))
        ids = [name for name in frame if self.name == "amazon" or name.endswith("_id") or name == "tab"]
        return frame, labels, list(dict.fromkeys(ids + text_columns(frame)))


_KUAIRAND = {"time": "time", "categorical": "tag"}
PUBLIC = {
    "criteo": PublicLog("criteo", "tsv.gz", {"format": "criteo"}),
    "amazon": PublicLog("amazon", "csv", {"label": "ACTION"}),
    "flights": PublicLog("flights", "csv.gz", {"label": "late", "time": "scheduled"}),
    "kuairand click": PublicLog("kuairand", "csv.gz", {"label": "click", "ignore": "like"} | _KUAIRAND),
    "kuairand like": PublicLog("kuairand", "csv.gz", {"label": "like", "ignore": "click"} | _KUAIRAND),
}


def with_clock(frame: pd.DataFrame, column: str | None) -> pd.DataFrame:
    if not column:
        return frame
    time = pd.to_datetime(frame[column])
    return frame.drop(columns=column).assign(hour=time.dt.hour, weekday=time.dt.day_of_week)


def text_columns(frame: pd.DataFrame) -> list[str]:
    return [name for name in frame if not pd.api.types.is_numeric_dtype(frame[name])]


def simulated(name: str, rows: int, test_rows: int, drop: tuple[str, ...] = (), **settings: Any) -> tuple[Path, Path]:
    """A training file, and a test file of the rows that follow it."""
    from clickleaf import Simulator
    from clickleaf.data.writers import write_tables

    paths = scratch() / f"train-{name}", scratch() / f"test-{name}"
    if not paths[1].exists():
        tables = (table.drop_columns(list(drop)) for table in Simulator(**settings).log(rows + test_rows))
        write_tables((next(tables) for _ in range(rows // 100_000)), paths[0])
        write_tables(tables, paths[1])
    return paths


def tokens(frame: pd.DataFrame) -> pd.DataFrame:
    """Every value as a short category. Counts are binned as floor(3 ln(1 + x)), signed numbers alike."""
    columns = {}
    for name, values in frame.items():
        if pd.api.types.is_numeric_dtype(values):
            values = (np.sign(values) * np.floor(3 * np.log1p(values.abs()))).astype("Int64")
        columns[name] = values.astype(str)
    return pd.DataFrame(columns)


def vw_lines(frame: pd.DataFrame, labels: pd.Series, namespace_each: bool = False) -> str:
    """One namespace, `a`; or one for each column, named by NAMESPACES."""
    line = labels.astype(str) + ("" if namespace_each else " |a")
    for letter, (_, values) in zip(NAMESPACES, tokens(frame).items(), strict=False):
        line += ((f" |{letter} " if namespace_each else f" {letter}") + values).fillna("")
    return "\n".join(line) + "\n"


NAMESPACES = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

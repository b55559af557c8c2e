"""LightGBM at its defaults, behind pandas: `train LOG MODEL` or `predict MODEL LOG OUT`. The label is `click`."""

import pickle
import sys
from pathlib import Path

import pandas as pd


def read(name: str) -> pd.DataFrame:
    if Path(name).is_dir():
        return pd.concat(map(read, sorted(map(str, Path(name).iterdir()))), ignore_index=True)
    if name.endswith(".jsonl"):
        return pd.read_json(name, lines=True, engine="pyarrow")
    return pd.read_parquet(name) if name.endswith(".parquet") else pd.read_csv(name, engine="pyarrow")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from peers.boosters import LightGbm

    if sys.argv[1] == "train":
        rows = read(sys.argv[2])
        clicks, texts = rows.pop("click"), [name for name in rows if not pd.api.types.is_numeric_dtype(rows[name])]
        Path(sys.argv[3]).write_bytes(pickle.dumps(LightGbm(rows, clicks, texts, {"objective": "binary"})))
    else:
        p = pickle.loads(Path(sys.argv[2]).read_bytes()).predict(read(sys.argv[3]).drop(columns="click"), 2)
        pd.DataFrame({"p": p}).to_parquet(sys.argv[4])

"""Default CatBoost and tuned LightGBM. As a program, `boosters.py CLASS LOG OUT` trains and pickles one."""

import sys
from pathlib import Path
from typing import Any

import pandas as pd

TUNED = {
    "objective": "binary",
    "learning_rate": 0.03,
    "num_leaves": 63,
    "feature_fraction": 0.4,
    "min_data_in_leaf": 100,
    "cat_smooth": 50,
    "cat_l2": 50,
    "lambda_l2": 20,
    "max_cat_threshold": 16,
}


class CatBoost:
    """Stops early, with patience 50, on the last tenth of the rows."""

    def __init__(self, frame: pd.DataFrame, labels: pd.Series, categories: list[str]) -> None:
        import catboost

        self.blanks = {name: "" for name in categories if not pd.api.types.is_numeric_dtype(frame[name])}
        frame, cut = frame.fillna(self.blanks), len(frame) * 9 // 10
        self.model = catboost.CatBoostClassifier(
            cat_features=categories, early_stopping_rounds=50, verbose=0, allow_writing_files=False
        ).fit(frame[:cut], labels[:cut], eval_set=(frame[cut:], labels[cut:]))

    def predict(self, frame: pd.DataFrame, threads: int) -> Any:
        return self.model.predict_proba(frame.fillna(self.blanks), thread_count=threads)[:, 1]


class LightGbm:
    """Stops likewise. Categories are native, with those seen under 10 times as missing."""

    def __init__(self, frame: pd.DataFrame, labels: pd.Series, categories: list[str], settings: Any = TUNED) -> None:
        import lightgbm

        counts = {name: frame[name].value_counts() for name in categories}
        self.levels = {name: seen.index[seen >= 10] for name, seen in counts.items()}
        frame, cut = self._typed(frame), len(frame) * 9 // 10
        train, held = lightgbm.Dataset(frame[:cut], labels[:cut]), lightgbm.Dataset(frame[cut:], labels[cut:])
        self.model = lightgbm.train(
            settings | {"verbosity": -1}, train, 5000, [held], callbacks=[lightgbm.early_stopping(50, verbose=False)]
        )

    def _typed(self, frame: pd.DataFrame) -> pd.DataFrame:
        coded = {
            name: pd.Categorical.from_codes(seen.get_indexer(frame[name]), seen) for name, seen in self.levels.items()
        }
        return frame.assign(**coded)

    def predict(self, frame: pd.DataFrame, threads: int) -> Any:
        return self.model.predict(self._typed(frame), num_threads=threads)


if __name__ == "__main__":
    import pickle

    sys.path.insert(0, str(Path(__file__).parents[1]))
    from logs import PUBLIC, text_columns, with_clock
    from peers import boosters

    name, log, out = sys.argv[1:]
    if log in PUBLIC:
        data = PUBLIC[log].for_peers("train")
    else:
        rows = pd.read_parquet(log)
        clicks = rows.pop("click")
        rows = with_clock(rows.drop(columns="true_p"), "time")
        data = rows, clicks, text_columns(rows)
    Path(out).write_bytes(pickle.dumps(getattr(boosters, name)(*data)))

"""Growing trees with LightGBM. Nothing else imports it."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clickleaf.cluster.executor import CollectiveRank
from clickleaf.metrics import LOGIT_LIMIT, losses, observed
from clickleaf.runtime import parallel, progress
from clickleaf.runtime.arrays import F32, F64, U8
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.jit import kernel
from clickleaf.trees.forest import Forest
from clickleaf.trees.tree import Trees

MOST_TREES = 2000
_SPINS = "GOMP_SPINCOUNT"
_BINS, _COARSE_BINS = 127, 31
_MOST_LEAST_ROWS, _MOST_L2 = 60, 20
_WORTH_THREADS = 500_000  # values; with fewer, threads mostly wait for one another


class TreeRows(NamedTuple):
    matrix: F32
    """Shape (features, rows)."""
    clicks: F64
    trials: F64
    base: F64
    """The true logit that the trees add to."""
    kept_negatives: float = 1.0
    coverage: F64 | float = 1.0

    def observed(self, scores: F64) -> F64:
        """The click rates that these rows should show, given the trees' scores."""
        return observed(self.base + scores, self.kept_negatives, self.coverage)


@dataclass(frozen=True)
class TreeParameters:
    leaves: int
    rate: float = 0.1
    feature_share: float = 1.0
    random_thresholds: bool = False


def load_lightgbm() -> Any:
    """OpenMP reads on loading how long its idle threads spin. By default, they would crawl beside any busy process."""
    unset = "lightgbm" not in sys.modules and _SPINS not in os.environ
    try:
        if unset:
            os.environ[_SPINS] = "2000"
        import lightgbm
    except OSError as error:
        raise InputError(
            f"LightGBM, which grows the trees, cannot start: {error}. It needs the OpenMP library: "
            "`apt-get install libgomp1` on Debian, or `brew install libomp` on macOS."
        ) from None
    finally:
        if unset:
            os.environ.pop(_SPINS, None)
    return lightgbm


@dataclass(frozen=True)
class _MissingClicks:
    """Log loss for LightGBM where some clicks were not caught. Unlike sampling, that is no shift of the logit."""

    kept_negatives: float

    def derivatives(self, scores: F64, data: Any) -> tuple[F32, F32]:
        weights, coverage = data.get_weight(), _coverage_of(data)
        slopes, curvatures = np.empty((2, len(scores)), np.float32)
        _derive(scores, data.get_label(), self.kept_negatives, coverage, slopes, curvatures)
        return (slopes, curvatures) if weights is None else (slopes * weights, curvatures * weights)

    def loss(self, scores: F64, data: Any) -> tuple[str, float, bool]:
        p = observed(scores + np.log(self.kept_negatives), self.kept_negatives, _coverage_of(data))
        loss = np.average(losses(p, data.get_label(), np.ones(1)), weights=data.get_weight())
        return "cross_entropy", float(loss), False


def _coverage_of(data: Any) -> F64:
    """A fold of a cross-validation has some rows of another dataset."""
    coverage: F64 = data.coverage if data.used_indices is None else data.reference.coverage[data.used_indices]
    return coverage


@kernel()
def _derive(scores: F64, shares: F32, kept_negatives: float, coverages: F64, slopes: F32, curvatures: F32) -> None:
    for row in range(len(scores)):
        odds, coverage = kept_negatives * np.exp(min(scores[row], LOGIT_LIMIT)), coverages[row]
        uncaught = 1 + (1 - coverage) * odds  # 1 over the slope of the observed logit against the true one
        p = coverage * odds / (coverage * odds + kept_negatives * uncaught)
        slopes[row], curvatures[row] = (p - shares[row]) / uncaught, p * (1 - p) / uncaught**2


class Grower:
    """Bins the rows once, for any number of forests, which may grow at the same time."""

    def __init__(
        self,
        rows: TreeRows,
        seed: int,
        threads: int,
        coarse: Sequence[bool] = (),
        network: dict[str, Any] | None = None,
    ) -> None:
        """Features that are `coarse` get fewer thresholds, which makes growing and scoring quicker."""
        self.lightgbm = load_lightgbm()
        self.features, self.rows = rows.matrix.shape
        self.threads = threads if rows.matrix.size > _WORTH_THREADS else 1
        self.settings = {
            "objective": "cross_entropy",  # log loss, for shares of clicks as well as 0 and 1
            "min_data_in_leaf": int(np.clip(self.rows // 100, 2, _MOST_LEAST_ROWS)),
            "lambda_l2": float(np.clip(self.rows / 200, 3, _MOST_L2) * rows.trials.mean()),
            "max_bin": _BINS,
            "max_bin_by_feature": [_COARSE_BINS if flag else _BINS for flag in coarse] or None,
            "min_data_in_bin": 1 if self.rows < 1000 else 3,
            "bin_construct_sample_cnt": int(np.clip(1_500_000 // self.features, 5000, 30_000)),
            "feature_pre_filter": False,
            "force_col_wise": True,
            "deterministic": True,
            "seed": seed,
            "verbosity": -1,
        } | (network or {})
        self._missing_clicks = _MissingClicks(rows.kept_negatives) if np.any(rows.coverage < 1) else None
        self.data = self._dataset(rows)
        if not network:  # where bins are agreed on, once it is up
            self.data.construct()

    def _dataset(self, rows: TreeRows, reference: Any = None) -> Any:
        shares = np.clip(rows.clicks / np.maximum(rows.trials, 1e-300), 0, 1)
        start = rows.base - np.log(rows.kept_negatives)
        weights = None if (rows.trials == 1).all() else rows.trials
        data = self.lightgbm.Dataset(
            rows.matrix.T, shares, reference, weights, init_score=start, params=self.settings | self._threading()
        )
        data.coverage = np.full(len(shares), rows.coverage)
        return data

    def _threading(self) -> dict[str, int]:
        """LightGBM has one count for the whole process, so all that runs at once must name the same."""
        return {"num_threads": parallel.thread_count(self.threads)}

    def _parameters(self, parameters: TreeParameters) -> dict[str, Any]:
        return self.settings | {
            **self._threading(),
            **({"objective": self._missing_clicks.derivatives, "metric": "None"} if self._missing_clicks else {}),
            "num_leaves": parameters.leaves,
            "learning_rate": parameters.rate,
            "feature_fraction": min(1.0, max(parameters.feature_share, 5 / self.features)),
            "extra_trees": parameters.random_thresholds,
        }

    def grow(self, parameters: TreeParameters, trees: int | None, held_out: TreeRows | None = None) -> Forest:
        """Without a count of `trees`, as many as do best on `held_out`."""
        watched = [] if trees or held_out is None else [self._dataset(held_out, self.data)]
        with progress.task("Growing trees", trees) as advance:
            stopping = [self._stopping(parameters)] if watched else []
            booster = self.lightgbm.train(
                self._parameters(parameters),
                self.data,
                trees or MOST_TREES,
                watched,
                feval=self._missing_clicks and self._missing_clicks.loss,
                callbacks=[*stopping, lambda _: advance(1)],
            )
        forest = Forest.from_lightgbm(booster)
        return forest if forest.trees.feature.size else Forest(Trees.of([], [], self.features))

    def cross_validate(self, parameters: TreeParameters, folds: U8) -> tuple[int, float]:
        """The best count of trees and its loss, where a held-out tenth would be too few rows to tell.

        `folds` are those of the rows' codes. Split otherwise, trees would gain by telling a row's fold from its codes.
        """
        self.data.params |= self._threading()  # for the folds' subsets
        parts = folds % 5 if len(np.unique(folds % 5)) > 1 else np.arange(self.rows) % 2
        splits = [(np.flatnonzero(parts != n), np.flatnonzero(parts == n)) for n in np.unique(parts)]
        loss = self._missing_clicks and self._missing_clicks.loss
        with progress.task("Choosing how many trees to grow"):
            curves = self.lightgbm.cv(
                self._parameters(parameters), self.data, 500, splits, feval=loss, callbacks=[self._stopping(parameters)]
            )
        curve = np.array(curves["valid cross_entropy-mean"])
        count = 1 + int(np.argmax(curve <= curve[-1] + 1 / self.rows))  # the last nat gained is mostly luck
        return count, float(curve[count - 1])

    def _stopping(self, parameters: TreeParameters) -> Any:
        return self.lightgbm.early_stopping(round(3 / parameters.rate), verbose=False, min_delta=1e-6)


def grow_in_collective(
    parameters: TreeParameters, count: int, seed: int, coarse: list[bool], parts: list[TreeRows], rank: CollectiveRank
) -> Trees:
    """One copy's part in LightGBM's data-parallel training. Every copy ends with the same trees."""
    network = {
        "tree_learner": "data",
        "machines": ",".join(rank.peers),
        "num_machines": len(rank.peers),
        "local_listen_port": rank.port,
        "pre_partition": True,
        "min_data_in_leaf": _MOST_LEAST_ROWS,  # what depends on a copy's own rows must not differ among them
        "lambda_l2": _MOST_L2,
    }
    matrix, clicks, trials, base = (np.concatenate(arrays, axis=-1) for arrays in list(zip(*parts, strict=True))[:4])
    coverage = np.concatenate([np.full(len(part.base), part.coverage) for part in parts])
    rows = TreeRows(matrix, clicks, trials, base, parts[0].kept_negatives, coverage)
    parts.clear()
    return Grower(rows, seed, rank.threads, coarse, network).grow(parameters, count).trees

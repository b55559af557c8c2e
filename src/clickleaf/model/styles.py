"""Choosing how a head's trees grow, and how many there are."""

from dataclasses import replace

import numpy as np

from clickleaf import parallel
from clickleaf.config import Config
from clickleaf.metrics import log_loss, sigmoid
from clickleaf.trees.forest import Forest
from clickleaf.trees.growing import MOST_TREES, Grower, Rows, Style

_FINAL_RATE = 0.06
_REGROWTH = {False: 1.2, True: 1.5}  # more rows and shorter steps bear more trees, above all with random thresholds
_HEAT_RATE, _HEAT_TREES = 0.3, 10
_CLOSE, _FEW_ROWS = 1.01, 50_000
_SLOW_START = 1.003  # random thresholds catch up later, so they get a head start


def try_in_full(config: Config, styles: tuple[Style, ...], grower: Grower, held: Rows | None) -> tuple[Style, Forest]:
    """The best style and its forest. Without rows to judge them by, it cross-validates."""

    def trial(style: Style) -> tuple[float, Style, Forest]:
        if held is None:
            count, loss = grower.cross_validate(style)
            return loss, style, grower.grow(style, config.trees or count)
        forest = grower.grow(_slowed(style, config.trees) if config.trees else style, config.trees, held)
        return _loss(forest, held), style, forest

    return min(parallel.side_by_side(trial, styles, config.threads), key=lambda tried: tried[0])[1:]


def contenders(config: Config, styles: tuple[Style, ...], grower: Grower, held: Rows, small: bool) -> tuple[Style, ...]:
    """The style that leads after a few long steps. A small log also tries those close behind, and a tiny one all."""

    def heat(style: Style) -> float:
        forest = grower.grow(replace(style, rate=_HEAT_RATE), _HEAT_TREES)
        return _loss(forest, held) / (_SLOW_START if style.random_thresholds else 1)

    if len(styles) == 1 or (small and grower.rows < _FEW_ROWS):
        return styles
    losses = parallel.side_by_side(heat, styles, config.threads)
    return tuple(s for s, loss in zip(styles, losses, strict=True) if loss <= min(losses) * (_CLOSE if small else 1))


def final_growth(config: Config, style: Style, trial: Forest) -> tuple[Style, int]:
    """How to grow the trial forest again, on more rows and with shorter steps."""
    slow = _slowed(style, config.trees)
    count = round(_REGROWTH[style.random_thresholds] * len(trial) * style.rate / slow.rate)
    return slow, config.trees or min(MOST_TREES, count)


def _slowed(style: Style, trees: int | None) -> Style:
    """A short forest that the user asked for needs long steps."""
    return replace(style, rate=float(np.clip(8 / trees, _FINAL_RATE, 0.3)) if trees else _FINAL_RATE)


def _loss(forest: Forest, rows: Rows) -> float:
    return log_loss(sigmoid(rows.base + forest.route(rows.frame, 0)[0]), rows.clicks, rows.trials)

"""Vowpal Wabbit's command line: the `vw` program if there is one, else its Python package's."""

import shutil
from pathlib import Path

import numpy as np
from harness import PEERS_PYTHON, run, scratch

VW = ("vw",) if shutil.which("vw") else (PEERS_PYTHON, "-m", "vowpalwabbit")


def log_loss(model: Path, test: Path, labels: np.ndarray) -> float:
    logits = scratch() / "vw-predictions"
    run(*VW, "--quiet", "-t", "-i", model, "-d", test, "-p", logits)
    return float(np.logaddexp(0, -(2 * labels - 1) * np.loadtxt(logits)).mean())

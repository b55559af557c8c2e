"""Calibrated click prediction: boosted trees whose leaves feed an online learner."""

from importlib import import_module

# Importing a package binds its name here, once. It comes first, so that `clickleaf.join` ends up as the function.
import_module("clickleaf.join")

# Lazy, which keeps `clickleaf --help` free of Numba and Arrow.
lazy from clickleaf.config.training import Config
lazy from clickleaf.evaluation.drift import drift
lazy from clickleaf.evaluation.explanations import explain
lazy from clickleaf.evaluation.off_policy import policy_value
lazy from clickleaf.evaluation.scores import evaluate
lazy from clickleaf.evaluation.studies import report, study
lazy from clickleaf.features.pagerank import pagerank
lazy from clickleaf.join.files import join
lazy from clickleaf.model.loading import load
lazy from clickleaf.model.model import Model
lazy from clickleaf.runtime.errors import InputError
lazy from clickleaf.simulation.simulator import Simulator, simulate
lazy from clickleaf.stream.engine import Stream
lazy from clickleaf.training.train import train
lazy from clickleaf.trees.forest import Forest

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Forest",
    "InputError",
    "Model",
    "Simulator",
    "Stream",
    "drift",
    "evaluate",
    "explain",
    "join",
    "load",
    "pagerank",
    "policy_value",
    "report",
    "simulate",
    "study",
    "train",
]

"""Calibrated click prediction: boosted trees whose leaves feed an online learner."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clickleaf.config.training import Config as Config
    from clickleaf.evaluation.drift import drift as drift
    from clickleaf.evaluation.explanations import explain as explain
    from clickleaf.evaluation.off_policy import policy_value as policy_value
    from clickleaf.evaluation.scores import evaluate as evaluate
    from clickleaf.evaluation.studies import report as report
    from clickleaf.evaluation.studies import study as study
    from clickleaf.features.pagerank import pagerank as pagerank
    from clickleaf.join.files import join as join
    from clickleaf.model.loading import load as load
    from clickleaf.model.model import Model as Model
    from clickleaf.runtime.errors import InputError as InputError
    from clickleaf.simulation.simulator import Simulator as Simulator
    from clickleaf.simulation.simulator import simulate as simulate
    from clickleaf.stream.engine import Stream as Stream
    from clickleaf.training.train import train as train
    from clickleaf.trees.forest import Forest as Forest

__version__ = "0.1.0"

# Importing on first use keeps `clickleaf --help` free of Numba and Arrow.
_HOMES = {
    "Config": "config.training",
    "Forest": "trees.forest",
    "InputError": "runtime.errors",
    "Model": "model.model",
    "Simulator": "simulation.simulator",
    "Stream": "stream.engine",
    "join": "join.files",
    "drift": "evaluation.drift",
    "evaluate": "evaluation.scores",
    "explain": "evaluation.explanations",
    "policy_value": "evaluation.off_policy",
    "report": "evaluation.studies",
    "study": "evaluation.studies",
    "load": "model.loading",
    "pagerank": "features.pagerank",
    "simulate": "simulation.simulator",
    "train": "training.train",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'clickleaf' has no attribute {name!r}")
    return getattr(import_module(f"clickleaf.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


# Importing a package binds its name here, once. `clickleaf.join` is to be the function, so that is undone now.
import_module("clickleaf.join")
del globals()["join"]

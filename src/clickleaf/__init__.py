"""Calibrated click prediction: boosted trees whose leaves feed an online learner."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clickleaf.config import Config
    from clickleaf.data.simulator import Simulator, simulate
    from clickleaf.errors import InputError
    from clickleaf.evaluation.explanations import explain
    from clickleaf.evaluation.off_policy import policy_value
    from clickleaf.evaluation.scores import evaluate
    from clickleaf.evaluation.studies import report, study
    from clickleaf.features.pagerank import pagerank
    from clickleaf.model.loading import load
    from clickleaf.model.model import Model
    from clickleaf.model.training import train
    from clickleaf.stream.engine import Stream
    from clickleaf.stream.join_files import join
    from clickleaf.trees.forest import Forest

__all__ = [
    "Config",
    "Forest",
    "InputError",
    "Model",
    "Simulator",
    "Stream",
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
__version__ = "0.1.0"

# Importing on first use keeps `clickleaf --help` free of Numba and Arrow.
_HOMES = {
    "Config": "config",
    "Forest": "trees.forest",
    "InputError": "errors",
    "Model": "model.model",
    "Simulator": "data.simulator",
    "Stream": "stream.engine",
    "join": "stream.join_files",
    "evaluate": "evaluation.scores",
    "explain": "evaluation.explanations",
    "policy_value": "evaluation.off_policy",
    "report": "evaluation.studies",
    "study": "evaluation.studies",
    "load": "model.loading",
    "pagerank": "features.pagerank",
    "simulate": "data.simulator",
    "train": "model.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'clickleaf' has no attribute {name!r}")
    return getattr(import_module(f"clickleaf.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""On a first run, a second process compiles what scores and learns, while this one compiles what reads the log."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from clickleaf.config.training import Config
from clickleaf.learners import learner_named
from clickleaf.learners.base import Examples, LearnerSpec
from clickleaf.learners.network import MINIBATCH
from clickleaf.runtime import parallel
from clickleaf.runtime.jit import is_uncompiled
from clickleaf.training.recipes import recipe_for
from clickleaf.trees.forest import Forest
from clickleaf.trees.kernels import route
from clickleaf.trees.tree import Trees

_FOREST = "forest"


@contextmanager
def learners_compiling(config: Config) -> Iterator[None]:
    recipe = recipe_for(config)
    wanted = {
        "dcn": recipe.members,
        _FOREST: bool(recipe.trees),
        "ffm": recipe.members,
        config.learner: not config.many_classes,
    }
    names = [name for name, used in wanted.items() if used and is_uncompiled(_module_of(name))]
    if not names or parallel.thread_count(config.threads) == 1:
        yield
        return
    command = [sys.executable, "-P", "-m", __name__, *names]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as helper:
        try:
            yield
        finally:
            helper.kill()


def _module_of(name: str) -> str:
    return (route if name == _FOREST else learner_named(name)).__module__


def _compile(name: str) -> None:
    if name == _FOREST:
        Forest(Trees.of([], [], 2)).route(np.zeros((2, 2), np.float32), 0)
        return
    examples = Examples.dense_only(np.zeros((MINIBATCH, 0), np.float32), *np.ones((6, MINIBATCH)))
    spec = LearnerSpec(Config(learner=name), np.ones(1, np.float32), np.zeros(1, np.int64), 0, 8, examples, np.empty(0))
    learner = learner_named(name).create(spec)
    learner.learn_pass(examples, 1)
    learner.logits(examples)


if __name__ == "__main__":
    parallel.die_with_parent()
    for _name in sys.argv[1:]:
        _compile(_name)

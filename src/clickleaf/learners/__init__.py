"""Online learners behind one interface. A new one is a file here, named below and in the help of `Config.learner`."""

from typing import get_args

from clickleaf.learners.base import Learner
from clickleaf.learners.bopr import Bopr
from clickleaf.learners.dcn import Dcn
from clickleaf.learners.ffm import Ffm
from clickleaf.learners.fm import Fm
from clickleaf.learners.ftrl import Ftrl
from clickleaf.learners.hierarchical import HierarchicalSoftmax
from clickleaf.learners.logistic import Logistic
from clickleaf.learners.softmax import Softmax
from clickleaf.learners.wide_deep import WideDeep
from clickleaf.runtime.errors import InputError, suggest

AnyLearner = Logistic | Ftrl | Bopr | Fm | Ffm | WideDeep | Dcn
AnyClassLearner = Softmax | HierarchicalSoftmax

LEARNERS: dict[str, type[Learner]] = {
    kind.__struct_config__.tag: kind for kind in get_args(AnyLearner | AnyClassLearner)
}


def learner_named(name: str) -> type[Learner]:
    if name not in LEARNERS:
        raise InputError(f"Unknown learner {name!r}. {suggest(name, LEARNERS)}")
    return LEARNERS[name]

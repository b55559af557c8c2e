"""scikit-learn estimators."""

from clickleaf.runtime.errors import needs_extra

with needs_extra("sklearn"):
    from clickleaf.sklearn.estimators import ClickClassifier, LeafEncoder, Treatment

__all__ = ["ClickClassifier", "LeafEncoder", "Treatment"]

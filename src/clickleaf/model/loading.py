"""Opening a model file."""

from clickleaf.model import file
from clickleaf.model.class_model import ClassModel
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.files import PathLike


def load_versioned(path: PathLike) -> tuple[ClickModel | ClassModel, str]:
    """The model, and a version that changes whenever the model does."""
    return file.read(path, ClickModel | ClassModel)


def load(path: PathLike) -> ClickModel | ClassModel:
    return load_versioned(path)[0]

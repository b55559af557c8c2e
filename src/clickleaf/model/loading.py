"""Opening a model file."""

from clickleaf.files import PathLike
from clickleaf.model import file
from clickleaf.model.class_model import ClassModel
from clickleaf.model.click_model import ClickModel


def load_versioned(path: PathLike) -> tuple[ClickModel | ClassModel, str]:
    """The model, and a version that changes whenever the model does."""
    return file.read(path, ClickModel | ClassModel)


def load(path: PathLike) -> ClickModel | ClassModel:
    return load_versioned(path)[0]

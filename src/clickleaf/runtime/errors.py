"""The exceptions that users are expected to meet, and help in wording them."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_SECRETS = re.compile(r"""(?<=://)[^\s?/:]*:[^\s?]*@|\?[\w.]+=(\S*[^\s.,:'"])?""")


class InputError(ValueError):
    """Data, options or a model file that cannot be used. The message says where, why and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


class GateError(InputError):
    """A new model is worse than the one that it is to replace."""


class MissingExtraError(ImportError):
    """An optional part's libraries are not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name}. In clickleaf's folder, run: pip install '.[{extra}]'"
        ) from None


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or else lists them."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if nearest := difflib.get_close_matches(name.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"There are: {listed(by_folded.values())}." if by_folded else ""


def listed(values: Iterable[object], most: int = 12) -> str:
    quoted = [shown(value) for value in values]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


def shown(value: object) -> str:
    """A user's value, quoted and cut so that it cannot flood or drive a terminal."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def without_secrets(text: str) -> str:
    """The text with each URL's user, password and settings left out."""
    return _SECRETS.sub("", text) if "://" in text else text

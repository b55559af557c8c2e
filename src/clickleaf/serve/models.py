"""Finding new models, vetting them, and laying them out for the workers."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from clickleaf.config.options import Names
from clickleaf.config.serving import ServerSettings, own_folder
from clickleaf.data.readers.formats import is_sparse
from clickleaf.model import file
from clickleaf.model.click_model import ClickModel
from clickleaf.model.loading import load_versioned
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.files import absolute, make_private, replacing
from clickleaf.serve.status import ServerStatus
from clickleaf.stream import mailbox
from clickleaf.stream.commands import Command
from clickleaf.stream.state.folder import StateFolder
from clickleaf.stream.state.registry import LATEST, ModelRegistry

log = logging.getLogger("clickleaf")


class Models:
    def __init__(self, settings: ServerSettings, folder: Path, status: ServerStatus, post: Callable[[], None]) -> None:
        """`post` shows the status to the workers."""
        self._settings, self._folder, self._status, self._post = settings, folder, status, post
        self._state = StateFolder(settings.state) if settings.state else None
        self._registry = ModelRegistry(settings.follow) if settings.follow else None
        self._seen: dict[str, object] = {}
        self._refusals: dict[str, str | None] = {}
        """Both by where the model came from."""
        self._needed: set[str] | None = None
        self._offered: tuple[Path, str] | None = None
        """The command that asks the learner to adopt MODEL, and that file's version."""
        if settings.shadow:
            file.write(folder / "shadow", _servable(settings.shadow, settings.lookup)[0].snapshot(), pack=False)
        for kept in filter(None, (self._state.model if self._state else None, self._pinned_copy)):
            with suppress(file.DamagedFileError):
                self._take(kept)
        if not status.version:
            self._take(settings.model)
        self.look()
        if settings.pin and status.version != settings.pin:
            raise InputError(f"Cannot pin version {settings.pin}: the model is version {status.version}.")

    @property
    def _pinned_copy(self) -> Path | None:
        """So that it can restart while the registry is out of reach, or if it could leave no mark there."""
        pin = self._settings.pin
        return own_folder() / "pinned" / pin if pin and pin.isalnum() and self._registry else None

    def look(self) -> None:
        settings = self._settings
        if self._registry:
            self._try("published", self._published_name, self._take_published)
        elif self._state:
            self._try("learned", _identity_of(self._state.model), self._take_learned)
            self._offer(self._state)
        else:
            self._try("given", _identity_of(Path(settings.model)), lambda: self._take(settings.model))
        self._status.refused = next(filter(None, self._refusals.values()), None)

    def _try(self, source: str, identify: Callable[[], object], take: Callable[[], None]) -> None:
        try:
            if (identity := identify()) == self._seen.get(source):
                return
        except OSError:  # there is none yet, or its home is out of reach for now
            return
        self._seen[source], self._refusals[source] = identity, None
        try:
            take()
        except (InputError, OSError) as error:
            self._refuse(source, str(error))
            if isinstance(error, OSError):
                del self._seen[source]

    def _refuse(self, source: str, reason: str) -> None:
        self._refusals[source] = reason
        if reason != self._status.refused:
            log.error("model refused", extra={"fields": {"error": reason, "model": self._status.version}})

    def _published_name(self) -> str:
        assert self._registry
        pin = self._settings.pin
        return self._registry.find(pin) if pin else self._registry.get(LATEST).decode(errors="replace")

    def _take_published(self) -> None:
        assert self._registry
        (download := self._folder / "download").write_bytes(self._registry.get(str(self._seen["published"])))
        self._take(download)
        if copy := self._pinned_copy:
            with suppress(OSError):
                self._registry.pin(copy.name)
            with suppress(OSError, InputError):
                make_private(copy.parent)
                with replacing(copy, private=True) as temporary:
                    temporary.write_bytes(download.read_bytes())

    def _take_learned(self) -> None:
        assert self._state
        self._take(self._state.model)

    def _offer(self, state: StateFolder) -> None:
        """A file at MODEL that the learner has not had goes to it, as if by `state adopt`."""
        last = state.path / "model-offered"

        def post() -> None:
            version = self._vetted(self._settings.model)[1]
            if not last.exists():
                state.write_json(last, version)
            elif version not in last.read_text():
                self._offered = mailbox.post(state, Command("adopt", model=absolute(self._settings.model))), version

        if not self._offered:
            self._try("given", _identity_of(Path(self._settings.model)), post)
        elif reply := mailbox.take_reply(self._offered[0]):
            version, self._offered = self._offered[1], None
            self._refuse("given", reply.refused) if reply.refused else state.write_json(last, version)

    def _vetted(self, path: Path | str) -> tuple[ClickModel, str]:
        model, version = _servable(path, self._settings.lookup)
        if self._needed is not None and (new := sorted(set(model.schema.required_features) - self._needed)):
            if not (self._state or self._registry):
                raise InputError(f"It needs {new[0]!r}, which callers do not send. Restart to serve it.")
            # The stream has seen callers send them. One that does not yet must not fail for it.
            model.schema = model.schema.read_as(replace(model.config, optional=(*model.config.optional, *new)))
        assert model.probe is not None
        probe = model.read(model.probe)
        if not np.isfinite(model.score(probe)).all():
            raise InputError(f"{path} predicts values that are not finite.")
        if self._settings.explore:
            model.spread(probe, steady=True)
        return model, version

    def _take(self, path: Path | str) -> None:
        (model, version), status = self._vetted(path), self._status
        if version == status.version or (status.version and self._settings.pin not in (None, version)):
            return
        file.write(self._folder / version, model.snapshot(), pack=False)
        old, self._needed = status.version, self._needed or set(model.schema.required_features)
        status.version, status.loaded_at, status.learned_at = version, time.time(), model.learned_at
        self._post()
        if old:
            (self._folder / old).unlink()  # workers keep what they have mapped
        log.info("model loaded", extra={"fields": {"model": version}})


def _identity_of(path: Path) -> Callable[[], object]:
    return lambda: ((state := path.stat()).st_ino, state.st_mtime_ns, state.st_size)


def _servable(path: Path | str, lookup: Names) -> tuple[ClickModel, str]:
    model, version = load_versioned(path)
    if not isinstance(model, ClickModel) or model.probe is None or is_sparse(model.config.format):
        raise InputError(f"{path} cannot be served: a server takes a click model that was trained on named columns.")
    model.schema = model.schema.with_tables(lookup)
    model.schema.refresh_tables()
    return model, version

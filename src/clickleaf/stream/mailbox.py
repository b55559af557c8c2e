"""How a command reaches a running stream, and its reply comes back: as files in the state folder."""

import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import msgspec

from clickleaf.stream.commands import Command
from clickleaf.stream.state.folder import StateFolder

_OURS = re.compile(r"\d+-[0-9a-f]{8}\.command")


class Reply(msgspec.Struct, omit_defaults=True):
    done: str | None = None
    refused: str | None = None
    by_gate: bool = False


def post(folder: StateFolder, command: Command) -> Path:
    path = folder.commands / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.command"
    folder.write_json(path, command)
    return path


def take_reply(path: Path) -> Reply | None:
    if not (answered := path.with_suffix(".reply")).exists():
        return None
    reply = msgspec.json.decode(answered.read_bytes(), type=Reply)
    answered.unlink()
    return reply


def pending(folder: StateFolder) -> Iterator[tuple[Path, Command | Reply]]:
    """Each must then be answered. One that the stream died of would kill it again, so it gets one try."""
    for path in sorted(path for path in folder.commands.iterdir() if _OURS.fullmatch(path.name)):
        if path.with_suffix(".started").exists():
            yield path, Reply(refused="The stream stopped while carrying this out, so nothing was done. Send it again.")
            continue
        path.with_suffix(".started").touch(0o600)
        try:
            command: Command | Reply = msgspec.json.decode(path.read_bytes(), type=Command)
        except msgspec.DecodeError as error:
            command = Reply(refused=f"The command is damaged: {error}")
        yield path, command


def answer(folder: StateFolder, path: Path, reply: Reply) -> None:
    folder.write_json(path.with_suffix(".reply"), reply)
    path.unlink(missing_ok=True)
    path.with_suffix(".started").unlink(missing_ok=True)

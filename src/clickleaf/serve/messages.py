"""Requests and replies. These definitions do the validating, and give the OpenAPI document."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from clickleaf.data.json_rows import JsonRows

MAX_BODY_BYTES = 16 << 20
MAX_ROWS = 10_000
_SHORT_BODY = 4096  # dicts of so few rows cost less than looking for their layout

Id = Annotated[str, Meta(min_length=1, max_length=256)] | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Row = dict[str, Any]
Scalar = str | int | float | bool | None


class Message(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Predict(Message):
    rows: Annotated[list[Row], Meta(max_length=MAX_ROWS)]


class Predictions(Message, omit_defaults=True):
    model: str
    p: list[float]
    p_conversion: list[float] | None = None
    value: list[float] | None = None


class Range(Message):
    min: float | None = None
    max: float | None = None


class Rank(Message):
    request_id: Id | None = None
    context: Row = {}
    candidates: Annotated[list[Row | Id], Meta(max_length=MAX_ROWS)] | None = None
    """Left out, they are the whole catalog."""
    filter: dict[str, Scalar | list[Scalar] | Range] = {}
    top: Annotated[int, Meta(ge=1, le=MAX_ROWS)] | None = None
    shown: bool = False
    explore: bool | None = None


class Item(Message, omit_defaults=True):
    item_id: Id
    p: float
    score: float
    p_conversion: float | None = None
    value: float | None = None


class Ranking(Message):
    request_id: Id
    model: str
    items: list[Item]


class Shown(Message):
    item_id: Id
    position: Annotated[int, Meta(ge=1, le=MAX_ROWS)]


class Impression(Message):
    request_id: Id
    items: Annotated[list[Id | Shown], Meta(max_length=MAX_ROWS)]


class Click(Message):
    request_id: Id
    item_id: Id


class Conversion(Click):
    value: Annotated[float, Meta(ge=0, le=1e15)] | None = None


class Problem(Message):
    error: str


def decoder_of(kind: type[Message]) -> Callable[[bytes], Any]:
    """Rows that are laid out alike stay JSON, as `JsonRows`."""
    decode = msgspec.json.Decoder(kind).decode
    if not (field := {Predict: "rows", Rank: "candidates"}.get(kind)):
        return decode
    undecoded = msgspec.defstruct(kind.__name__, [(field, msgspec.Raw, msgspec.Raw())], bases=(kind,))
    decode_rest = msgspec.json.Decoder(undecoded).decode

    def decode_message(body: bytes) -> Any:
        if len(body) > _SHORT_BODY and (rows := JsonRows.of(getattr(message := decode_rest(body), field), MAX_ROWS)):
            setattr(message, field, rows)
            return message
        return decode(body)

    return decode_message

"""Requests and replies. These definitions do the validating, and give the OpenAPI document."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

MAX_BODY_BYTES = 16 << 20
MAX_ROWS = 10_000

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

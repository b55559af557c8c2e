"""The OpenAPI document."""

from functools import cache
from typing import Any

import msgspec

import clickleaf
from clickleaf.serve import messages

POSTS: dict[str, tuple[type[messages.Message], type | None]] = {
    "predict": (messages.Predict, messages.Predictions),
    "rank": (messages.Rank, messages.Ranking),
    "impression": (messages.Impression, None),
    "click": (messages.Click, None),
    "conversion": (messages.Conversion, None),
}
_GETS = {
    "/v1/model": "The model's version and columns, and the stream's status",
    "/v1/status": "The same, with recent figures over time",
    "/health/live": "The process answers",
    "/health/ready": "The model is loaded and warm",
    "/metrics": "Prometheus metrics",
}
_REFUSALS = {401: "No token", 403: "From a web page", 409: "No events are kept", 413: "Too large"}
_REFUSALS |= {415: "Not JSON", 422: "Bad input", 503: "Overloaded, or events cannot be stored"}


@cache
def document() -> dict[str, Any]:
    kinds = [messages.Problem, *(kind for pair in POSTS.values() for kind in pair if kind)]
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    content = {kind: {"content": {"application/json": {"schema": s}}} for kind, s in zip(kinds, schemas, strict=True)}
    refusals = {str(status): {"description": why, **content[messages.Problem]} for status, why in _REFUSALS.items()}
    paths: dict[str, Any] = {
        path: {"get": {"responses": {"200": {"description": what}}}} for path, what in _GETS.items()
    }
    for name, (request, reply) in POSTS.items():
        success = {"200": {"description": "Scored", **content[reply]}} if reply else {"202": {"description": "Stored"}}
        paths[f"/v1/{name}"] = {
            "post": {"requestBody": {"required": True, **content[request]}, "responses": success | refusals}
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "clickleaf", "version": clickleaf.__version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"token": []}],
    }

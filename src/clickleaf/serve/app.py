"""HTTP: routes, limits and who may call."""

import asyncio
import base64
import hmac
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import prometheus_client
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

import clickleaf
from clickleaf.config.serving import is_loopback, token
from clickleaf.model.description import describe_columns
from clickleaf.runtime.errors import InputError
from clickleaf.runtime.parallel import die_with_parent
from clickleaf.serve import deadlines, instruments, messages, openapi, tensors
from clickleaf.serve.status import FOLDER_VARIABLE
from clickleaf.serve.worker import NotLoggingError, Worker

Handler = Callable[[Request], Awaitable[Response]]
_LONGEST_QUEUE_SECONDS = 1.0
_PAGE_POLICY = "default-src 'unsafe-inline'; connect-src 'self'; frame-ancestors 'none'"
_JSON_LENGTH, _INFERENCE = "inference-header-content-length", msgspec.json.Decoder(tensors.Inference).decode
log = logging.getLogger("clickleaf")


class RefusalError(Exception):
    def __init__(self, status: int, reason: str, **headers: str) -> None:
        self.response = _json(messages.Problem(reason), status, headers)


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    spelled = {name.replace("_", "-"): text for name, text in (headers or {}).items()}
    return Response(msgspec.json.encode(value), status, spelled, "application/json")


class Service:
    def __init__(self, worker: Worker) -> None:
        self.worker, self._token = worker, token().encode()
        self._turned_at = time.monotonic()
        self._metrics = instruments.registry(worker.status)

    @asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        async def note_turns() -> None:
            while True:
                self._turned_at = time.monotonic()
                await asyncio.sleep(0.05)

        watching = asyncio.create_task(note_turns())
        yield
        watching.cancel()

    def routes(self) -> list[Route]:
        worker, page = self.worker, files("clickleaf.serve").joinpath("page.html").read_text()
        pages: dict[str, Callable[[], Response]] = {
            "/": lambda: HTMLResponse(page, headers={"content-security-policy": _PAGE_POLICY}),
            "/v1/model": lambda: _json(self._model(worker)),
            "/v1/status": lambda: _json(self._model(worker) | self._activity()),
            "/metrics": lambda: Response(prometheus_client.generate_latest(self._metrics), media_type="text/plain"),
            "/openapi.json": lambda: _json(openapi.document()),
            "/health/live": lambda: _json({"live": True} | self._trouble()),
            "/health/ready": lambda: _json(
                {"ready": True} | self._trouble()
            ),  # a worker takes no connection before it is warm
        }
        routes = [Route(path, self._guarded(path, _getting(make))) for path, make in pages.items()]
        for name, (kind, _) in openapi.POSTS.items():
            routes.append(
                Route(
                    f"/v1/{name}",
                    self._guarded(f"/v1/{name}", self._posting(kind, getattr(worker, name))),
                    methods=["POST"],
                )
            )
        routes += self._inference_routes(pages)
        if worker.settings.demo:
            routes.append(Route("/demo/clicks", self._guarded("/demo/clicks", self._toggle_clicks), methods=["POST"]))
        return sorted(routes, key=lambda route: "POST" not in (route.methods or ()))  # they are tried in turn

    def _inference_routes(self, pages: dict[str, Callable[[], Response]]) -> list[Route]:
        """The Open Inference Protocol."""
        server = {"name": "clickleaf", "version": clickleaf.__version__, "extensions": ["binary_tensor_data"]}
        plain = {"/v2": lambda: _json(server)} | {f"/v2{path}": pages[path] for path in pages if "/health/" in path}
        routes = [Route(path, self._guarded(path, _getting(make))) for path, make in plain.items()]
        for ending, handle in (("", self._metadata), ("/ready", self._model_ready), ("/infer", self._infer)):
            guarded, methods = self._guarded(f"/v2/models{ending}", handle), ["POST" if ending == "/infer" else "GET"]
            routes += [
                Route(f"/v2/models/{{name}}{part}{ending}", guarded, methods=methods)
                for part in ("", "/versions/{version}")
            ]
        return routes

    def _require_named(self, request: Request) -> None:
        name, version = self.worker.name, self.worker.ranker.version
        if request.path_params["name"] != name or request.path_params.get("version", version) != version:
            raise RefusalError(404, f"This server has the model {name!r}, in version {version}.")

    async def _model_ready(self, request: Request) -> Response:
        self._require_named(request)
        return _json({"name": self.worker.name, "ready": True})

    async def _metadata(self, request: Request) -> Response:
        self._require_named(request)
        worker = self.worker
        inputs = {
            one["name"]: one for ranker in worker.rankers() for one in tensors.describe_inputs(ranker.model.schema)
        }
        outputs = [{"name": name, "datatype": tensors.NUMBER, "shape": [-1]} for name in worker.outputs()]
        about = {"name": worker.name, "versions": [worker.ranker.version], "platform": "clickleaf"}
        return _json(about | {"inputs": list(inputs.values()), "outputs": outputs})

    async def _infer(self, request: Request) -> Response:
        self._require_named(request)
        stated = request.headers.get(_JSON_LENGTH, "")
        if "content-encoding" in request.headers:
            raise RefusalError(415, "Send the body uncompressed.")
        message, binary = await self._read(request, _INFERENCE, int(stated) if stated.isdecimal() else None)
        self._begin_deadline(request, message.parameters.timeout / 1e6)
        version, figures = self.worker.infer(tensors.read_tensors(message, np.frombuffer(bytearray(binary), np.uint8)))
        text, binary = tensors.write_outputs(
            message, {"model_name": self.worker.name, "model_version": version}, figures
        )
        if not binary:
            return Response(text, media_type="application/json")
        return Response(text + binary, 200, {_JSON_LENGTH: str(len(text))}, "application/octet-stream")

    def _begin_deadline(self, request: Request, own: float = 0.0) -> None:
        try:
            stated = float(request.headers.get(deadlines.HEADER, 0)) / 1000
        except ValueError:
            raise RefusalError(422, "The header Deadline-Ms must be a number.") from None
        deadlines.begin(request.scope[deadlines.ARRIVED], stated or own or self.worker.settings.deadline)

    def _activity(self) -> dict[str, Any]:
        status, settings = self.worker.status(), self.worker.settings
        events = "learned" if settings.learn else "sent" if settings.sinks() else "dropped"
        return {"now": time.time(), "started_at": status.started_at, "events": events, "history": status.history}

    def _trouble(self) -> dict[str, str]:
        """Health stays 200 while it can rank: a broker's outage must not take a whole fleet out of service."""
        status = self.worker.status()
        problem = status.problem or (status.refused and f"A new model was refused: {status.refused}")
        return {"problem": problem} if problem else {}

    def _model(self, worker: Worker) -> dict[str, Any]:
        ranker, status, settings = worker.ranker, worker.status(), worker.settings
        then = worker.then and self._model(worker.then)
        return {
            "name": worker.name,
            "model": ranker.version,
            "age_seconds": time.time() - status.loaded_at,
            "rows": ranker.model.rows,
            "columns": describe_columns(ranker.model.schema),
            "required": list(dict.fromkeys(ranker.model.schema.required_features + (then["required"] if then else []))),
            "pinned": bool(settings.pin),
            "refused": status.refused,
            "problem": status.problem,
            "stream": status.stream,
            "demo": {"broken": (self.worker.folder / "broken").exists()} if settings.demo else None,
        } | ({"then": then} if then else {})

    async def _toggle_clicks(self, request: Request) -> Response:
        flag = self.worker.folder / "broken"
        flag.unlink() if flag.exists() else flag.touch()
        return Response(status_code=202)

    def _guarded(self, path: str, handle: Handler) -> Handler:
        async def guarded(request: Request) -> Response:
            started = time.perf_counter()
            try:
                if "/health/" not in path:
                    self._admit(request, path)
                response = await handle(request)
            except RefusalError as refusal:
                response = refusal.response
            except (InputError, NotLoggingError) as error:
                response = _json(messages.Problem(str(error)), 422 if isinstance(error, InputError) else 409)
            except deadlines.DeadlineError as error:
                instruments.DEADLINES_MISSED.inc()
                response = _json(messages.Problem(str(error)), 504)
            except OSError as error:
                log.error("events not stored", extra={"fields": {"error": str(error)}})
                response = _json(messages.Problem("The event could not be stored. Try again."), 503)
            instruments.LATENCY.labels(path, response.status_code).observe(time.perf_counter() - started)
            return response

        return guarded

    def _admit(self, request: Request, path: str) -> None:
        headers = request.headers
        if self._token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            offered = given.encode()
            if scheme.lower() == "basic":  # so that a browser can open the status page
                with suppress(ValueError):
                    offered = base64.b64decode(offered).partition(b":")[2]
            if not hmac.compare_digest(offered, self._token):
                raise RefusalError(401, "Send the token, as `Authorization: Bearer TOKEN`.", www_authenticate="Basic")
        elif not self.worker.settings.socket and not is_loopback(
            (host := headers.get("host", "localhost")).rpartition(":")[0] or host
        ):
            raise RefusalError(403, "Without a token, this server answers to localhost only.")  # against DNS rebinding
        if request.method == "POST":
            own_page = path == "/demo/clicks" and headers.get("origin") == f"http://{headers.get('host')}"
            if "origin" in headers and not own_page:
                raise RefusalError(403, "A web page may not post here.")

    def _posting(self, kind: type[messages.Message], answer: Callable[[Any], Awaitable[Any]]) -> Handler:
        decode = messages.decoder_of(kind)

        async def post(request: Request) -> Response:
            if not request.headers.get("content-type", "").lower().startswith("application/json"):
                raise RefusalError(415, "Send `Content-Type: application/json`.")
            message, _ = await self._read(request, decode)
            if kind in (messages.Rank, messages.Predict):  # an event is never dropped
                self._begin_deadline(request)
            reply = await answer(message)
            return Response(status_code=202) if reply is None else _json(reply)

        return post

    async def _read(
        self, request: Request, decode: Callable[[bytes], Any], length: int | None = None
    ) -> tuple[Any, bytes]:
        """The message in the body, or in so many bytes of it, and the rest."""
        worked = time.thread_time()
        try:
            body = await _body(request)
            # It has waited for the event loop to turn, or for other requests while its body came in.
            if max(time.monotonic() - self._turned_at, time.thread_time() - worked) > _LONGEST_QUEUE_SECONDS:
                raise RefusalError(503, "The server is overloaded.", retry_after="1")
            return decode(body[:length]), body[len(body) if length is None else length :]
        except RecursionError:
            raise RefusalError(422, "The body is nested too deeply.") from None
        except (msgspec.DecodeError, UnicodeError, ClientDisconnect) as error:
            raise RefusalError(422, str(error).replace("$.", "")) from None


def _getting(make: Callable[[], Response]) -> Handler:
    async def get(request: Request) -> Response:
        return make()

    return get


async def _body(request: Request) -> bytes:
    parts, size = [], 0
    announced = int(request.headers.get("content-length") or 0)
    async for part in request.stream():
        parts.append(part)
        size += len(part)
        if max(size, announced) > messages.MAX_BODY_BYTES:
            raise RefusalError(413, f"The body is over {messages.MAX_BODY_BYTES >> 20} MB, which is the limit.")
    return b"".join(parts)


def create() -> Starlette:
    instruments.log_as_json()
    worker = Worker(Path(os.environ[FOLDER_VARIABLE]))
    if worker.settings.workers > 1:
        die_with_parent()
    service = Service(worker)
    return Starlette(routes=service.routes(), lifespan=service.lifespan)

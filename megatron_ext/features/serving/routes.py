"""The routes of serve."""

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from megatron_ext.errors import UsageError
from megatron_ext.features.serving import schemas
from megatron_ext.features.serving.choices import Choice, Json, Part, as_completion, as_message
from megatron_ext.features.serving.desk import Desk, Order
from megatron_ext.features.serving.options import ServeOptions
from megatron_ext.features.serving.schemas import Refusal
from megatron_ext.features.serving.served import ServedModel
from megatron_ext.features.serving.worker import Worker


@dataclass(frozen=True)
class _Kind:
    """How an answer is spelled."""

    prefix: str
    whole: str
    chunk: str
    choice: Callable[[Part, bool], Json]


_COMPLETION = _Kind("cmpl", "text_completion", "text_completion", as_completion)
_CHAT = _Kind("chatcmpl", "chat.completion", "chat.completion.chunk", as_message)


class Routes:
    def __init__(self, served: ServedModel, worker: Worker, options: ServeOptions) -> None:
        self.served = served
        self.options = options
        self.desk = Desk(worker, served.capacity)
        self.started = int(time.time())
        self.watchers: set[asyncio.Task[None]] = set()

    def app(self) -> FastAPI:
        app = FastAPI(dependencies=[Depends(self._authorize)], openapi_url=None)
        app.get("/health")(self.health)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.get("/tokenizer_info")(self.tokenizer_info)
        app.post("/v1/completions")(self.completions)
        app.post("/v1/chat/completions")(self.chat_completions)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)
        for kind in (Refusal, UsageError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _refuse)
        return app

    async def health(self) -> Json:
        running = len(self.desk.worker.engine.running)
        return {"running": running, "waiting": max(0, self.desk.taken - running)}

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self.served.name)]}

    async def model(self, name: str) -> Json:
        self._check_name(name)
        facts = {"created": self.started, "max_model_len": self.served.max_length}
        return {"id": name, "object": "model", "owned_by": "megatron_ext", **facts}

    async def tokenizer_info(self) -> Json:
        return self.served.tokenizer_info()

    async def tokenize(self, request: Request) -> Json:
        body = await self._read(request, schemas.Tokenize)
        model = self.served.model
        encode = model.encode if body.add_special_tokens else model.encode_bare
        tokens = encode(body.prompt, "prompt")
        return {"tokens": tokens, "count": len(tokens)}

    async def detokenize(self, request: Request) -> Json:
        body = await self._read(request, schemas.Detokenize)
        return {"prompt": self.served.decode(self.served.known(body.tokens))}

    async def completions(self, request: Request) -> Response:
        body = await self._read(request, schemas.Completion)
        return await self._answer(request, body, self.served.completions(body), _COMPLETION)

    async def chat_completions(self, request: Request) -> Response:
        body = await self._read(request, schemas.Chat)
        return await self._answer(request, body, self.served.chats(body), _CHAT)

    async def _authorize(self, request: Request) -> None:
        key = self.options.api_key
        if key:
            given = request.headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(given, f"Bearer {key}".encode()):
                raise Refusal(401, "the API key is missing or wrong.")
        elif "origin" in request.headers:  # Any page that the user has open could send it.
            raise Refusal(403, "a server without --api-key does not answer web pages.")

    async def _read[T: schemas.Body](self, request: Request, schema: type[T]) -> T:
        limit = self.options.max_request_mb
        received = bytearray()
        async for chunk in request.stream():
            received += chunk
            if len(received) > limit * 1e6:
                raise Refusal(413, f"the request is above the limit of {limit:g} MB.")
        body = schema.parse(bytes(received))
        self._check_name(body.model or self.served.name)
        return body

    def _check_name(self, name: str) -> None:
        if name != self.served.name:
            raise Refusal(404, f"the model here is called {self.served.name!r}.", "model")

    async def _answer(
        self, request: Request, body: schemas.Generation, choices: list[Choice], kind: _Kind
    ) -> Response:
        order = self.desk.admit(choices)
        watcher = asyncio.create_task(_give_up_with(request, order))
        self.watchers.add(watcher)  # The event loop holds its tasks only weakly.
        watcher.add_done_callback(self.watchers.discard)
        head = {
            "id": f"{kind.prefix}-{uuid.uuid4().hex}",
            "object": kind.chunk if body.stream else kind.whole,
            "created": int(time.time()),
            "model": self.served.name,
        }
        if body.stream:
            events = _events(order, body, head, kind)
            return StreamingResponse(events, media_type="text/event-stream")
        wholes = [Part(choice.index) for choice in choices]
        async for part in order.parts():
            wholes[part.index] += part
        found = [kind.choice(whole, False) for whole in wholes]
        return JSONResponse(head | {"choices": found, "usage": _usage(choices, body.n)})


async def _give_up_with(request: Request, order: Order) -> None:
    """The server reports a disconnect when the client leaves, and once it has been answered."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    order.give_up()


async def _events(
    order: Order, body: schemas.Generation, head: Json, kind: _Kind
) -> AsyncIterator[str]:
    def event(fields: Json) -> str:
        return f"data: {json.dumps(fields)}\n\n"

    for choice in order.choices if kind is _CHAT else ():
        opening = as_message(Part(choice.index), True)
        opening["delta"]["role"] = "assistant"
        yield event(head | {"choices": [opening]})
    try:
        async for part in order.parts():
            if part.text or part.entries or part.finish_reason:
                yield event(head | {"choices": [kind.choice(part, True)]})
    except Refusal as refusal:
        yield event(_error(refusal))
        return
    if body.stream_options.include_usage:
        yield event(head | {"choices": [], "usage": _usage(order.choices, body.n)})
    yield "data: [DONE]\n\n"


def _usage(choices: list[Choice], per_prompt: int) -> Json:
    read = sum(len(choice.request.prompt) for choice in choices[::per_prompt])
    made = sum(choice.tokens for choice in choices)
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def _error(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.field, "code": None}}


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{request.method} {request.url.path}: {error.detail}.")
    elif not isinstance(error, Refusal):
        error = Refusal(400, " ".join(getattr(error, "problems", [])))
    return JSONResponse(_error(error), error.status)

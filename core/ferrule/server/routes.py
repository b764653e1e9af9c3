"""One model's routes. Each reads its body, and hands on what may take long."""

from __future__ import annotations

import base64
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

from anyio.from_thread import check_cancelled
from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import AliasChoices, BaseModel, Field, RootModel
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse

from ferrule.engine.intake import Prompt
from ferrule.errors import InputError
from ferrule.ir import Array
from ferrule.server import log
from ferrule.server.answers import Answer
from ferrule.server.anthropic_answer import MessagesDialect
from ferrule.server.anthropic_body import MessagesBody
from ferrule.server.attended import Attended
from ferrule.server.bodies import MAX_BODY, AdapterScale, Adapting, B, Body, Many, read
from ferrule.server.completions import NativeBody, NativeDialect, TextBody, TextDialect
from ferrule.server.gate import HEALTH
from ferrule.server.openai_chat import ChatBody, ChatDialect
from ferrule.server.pump import Pump
from ferrule.server.refusals import Refusal
from ferrule.server.responses_answer import ResponsesDialect
from ferrule.server.responses_body import ResponsesBody
from ferrule.server.service import Chat, Service

MAX_EMBEDDINGS = 2048
CONVERSATIONS = ChatBody, ResponsesBody, MessagesBody
"""The bodies that take messages, and so pictures."""

Texts = str | Many[int] | Annotated[Many[str] | Many[Many[int]], Field(max_length=MAX_EMBEDDINGS)]
Handler = Callable[[Service, B], Awaitable[Response]]

router = APIRouter()


class Tokenize(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: Literal[False] = False


class Detokenize(Body):
    tokens: Many[int]


class Embed(Adapting):
    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: None = None


class NativeEmbed(Adapting):
    input: Texts = Field(validation_alias=AliasChoices("input", "content"))


class SlotFile(Adapting):
    filename: str


class AdapterScales(RootModel[Many[AdapterScale]]):
    pass


BODIES: dict[str, type[BaseModel]] = {"/slots/{id}": SlotFile}
"""By the path of a POST. `_post` adds the others."""


def routes(service: Service) -> APIRouter:
    @contextlib.asynccontextmanager
    async def pumping(app: FastAPI) -> AsyncIterator[None]:
        app.state.service, service.pump = service, Pump(service.engine)
        with contextlib.closing(service.pump):
            yield

    whole = APIRouter(lifespan=pumping)
    whole.include_router(router)
    return whole


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def _post(kind: type[B], *paths: str) -> Callable[[Handler[B]], Handler[B]]:
    def register(handler: Handler[B]) -> Handler[B]:
        async def endpoint(request: Request) -> Response:
            service = _service(request)
            limit = service.max_conversation if kind in CONVERSATIONS else MAX_BODY
            return await handler(service, await read(request, kind, limit))

        for path in paths:
            BODIES[path] = kind
            router.post(path)(endpoint)
        return handler

    return register


@router.get(HEALTH[0])
@router.get(HEALTH[1])
async def health(request: Request) -> Response:
    _service(request).engine.check()
    return JSONResponse({"status": "ok"})


@router.get("/v1/models")
@router.get("/models")
async def models(request: Request) -> Response:
    service = _service(request)
    info = service.model.info
    entry = {
        "id": service.settings.alias,
        "object": "model",
        "created": service.started,
        "owned_by": "ferrule",
        "architecture": {
            "input_modalities": info.modalities,
            "output_modalities": ["text" if service.engine.causal else "embeddings"],
        },
        "meta": {"n_ctx": info.context, "n_vocab": info.vocabulary},
    }
    return JSONResponse({"object": "list", "data": [entry]})


@router.get("/props")
async def props(request: Request) -> Response:
    service = _service(request)
    info = service.model.info
    properties = {
        "default_generation_settings": {"n_ctx": info.context},
        "total_slots": service.engine.options.sequences,
        "model_alias": service.settings.alias,
        "chat_template": service.intake.template,
        "modalities": {"vision": service.sees, "audio": False},
    }
    return JSONResponse(properties)


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    text = generate_latest(_service(request).metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@router.get("/lora-adapters")
async def adapters(request: Request) -> Response:
    service = _service(request)
    entries = [
        {
            "id": id,
            "path": os.fsencode(adapter.path).decode(errors="replace"),
            "scale": service.scales[id],
            "task_name": adapter.task_name,
            "prompt_prefix": adapter.prompt_prefix,
        }
        for id, adapter in enumerate(service.engine.roster.adapters)
    ]
    return JSONResponse(entries)


@_post(AdapterScales, "/lora-adapters")
async def scale_adapters(service: Service, body: AdapterScales) -> Response:
    service.scales = service.engine.roster.conditions({x.id: x.scale for x in body.root}).scales
    return JSONResponse({"success": True})


@router.get("/slots")
async def slots(request: Request) -> Response:
    return JSONResponse(_service(request).slots.describe())


@router.post("/slots/{id}")
async def slot_action(request: Request, id: str, action: str = "") -> Response:
    service = _service(request)
    slots, slot = service.slots, service.slots.named(id)
    if action == "erase":
        counts = await service.aside(slots.erase, slot)
    elif action == "save":
        counts = await service.aside(slots.save, slot, (await read(request, SlotFile)).filename)
    elif action == "restore":
        body = await read(request, SlotFile)
        scales = body.scales() or service.scales
        counts = await service.aside(slots.restore, slot, body.filename, scales)
    else:
        raise Refusal(400, "action must be save, restore or erase.", "action")
    return JSONResponse({"id_slot": slot.id} | counts)


@_post(ChatBody, "/v1/chat/completions", "/chat/completions")
async def chat_completions(service: Service, body: ChatBody) -> Response:
    return Answer(service, body, body.chat(), ChatDialect(service, body))


@_post(ResponsesBody, "/v1/responses", "/responses")
async def responses(service: Service, body: ResponsesBody) -> Response:
    return Answer(service, body, body.chat(), ResponsesDialect(service, body))


@_post(TextBody, "/v1/completions")
async def completions(service: Service, body: TextBody) -> Response:
    return Answer(service, body, body.only_prompt(), TextDialect(service, body))


@_post(NativeBody, "/completion", "/completions")
async def completion(service: Service, body: NativeBody) -> Response:
    return Answer(service, body, body.only_prompt(), NativeDialect(service, body))


@_post(MessagesBody, "/v1/messages")
async def messages(service: Service, body: MessagesBody) -> Response:
    return Answer(service, body, body.chat(), MessagesDialect(service, body))


@_post(MessagesBody, "/v1/messages/count_tokens")
async def count_tokens(service: Service, body: MessagesBody) -> Response:
    return _rendering(
        service, body.chat(), body.functions(), lambda ids: {"input_tokens": len(ids)}
    )


@_post(ChatBody, "/apply-template")
async def apply_template(service: Service, body: ChatBody) -> Response:
    text = service.model.detokenize
    return _rendering(service, body.chat(), body.tools, lambda ids: {"prompt": text(ids)})


def _rendering(
    service: Service, chat: Chat, tools: object, worded: Callable[[list[int]], object]
) -> Response:
    def rendered(opened: Chat) -> Response:
        return JSONResponse(worded(service.render(opened, tools, capped=False)))

    async def answer() -> Response:
        async with service.opened(chat) as opened:
            return await run_in_threadpool(rendered, opened)

    return Attended.giving(answer)


@router.post("/v1/audio/speech")
async def speech(request: Request) -> Response:
    alias = _service(request).settings.alias
    raise Refusal(400, f"{alias} is a text model, and cannot speak. Use a speech model.", "model")


@_post(Tokenize, "/tokenize")
async def tokenize(service: Service, body: Tokenize) -> Response:
    def answer() -> Response:
        ids = service.model.tokenize(body.content, body.add_special, body.parse_special)
        return JSONResponse({"tokens": ids})

    return await run_in_threadpool(answer)


@_post(Detokenize, "/detokenize")
async def detokenize(service: Service, body: Detokenize) -> Response:
    return JSONResponse({"content": await run_in_threadpool(service.model.detokenize, body.tokens)})


@_post(Embed, "/v1/embeddings")
async def embeddings(service: Service, body: Embed) -> Response:
    def answer() -> Response:
        vectors, tokens = _embedded(service, body)
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(vector.tobytes()).decode()
                if body.encoding_format == "base64"
                else vector.tolist(),
            }
            for index, vector in enumerate(vectors)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), tokens)
        return JSONResponse(
            {"object": "list", "model": service.settings.alias, "data": data, "usage": usage}
        )

    return Attended.giving(lambda: service.aside(answer))


@_post(NativeEmbed, "/embedding", "/embeddings")
async def native_embeddings(service: Service, body: NativeEmbed) -> Response:
    def answer() -> Response:
        vectors = _embedded(service, body)[0].tolist()
        return JSONResponse([{"index": at, "embedding": [x]} for at, x in enumerate(vectors)])

    return Attended.giving(lambda: service.aside(answer))


def _embedded(service: Service, body: Embed | NativeEmbed) -> tuple[Array, int]:
    """The vectors, and the count of their tokens."""
    given: Any = body.input
    one = isinstance(given, str) or not given or isinstance(given[0], int)
    texts: list[Prompt] = [given] if one else given
    ids = []
    for index, text in enumerate(texts):
        check_cancelled()
        try:
            ids.append(service.intake.encoded(text))
        except InputError as error:
            refusal = Refusal.of(error)
            message = f"{refusal.message} This is about input.{index}."
            raise replace(refusal, message=message, field="input") from None
    log.count(prompt=(tokens := sum(map(len, ids))))
    return service.model._embed(ids, check_cancelled, body.scales() or service.scales), tokens

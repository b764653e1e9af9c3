"""One model's routes. Each reads its body, and hands on what may take long."""

from __future__ import annotations

import base64
import contextlib
import os
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from anyio.from_thread import check_cancelled
from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field, RootModel
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse

from ferrule.engine.intake import Prompt
from ferrule.errors import InputError
from ferrule.server.answers import Answer
from ferrule.server.anthropic_answer import MessagesDialect
from ferrule.server.anthropic_body import MessagesBody
from ferrule.server.attended import Attended
from ferrule.server.bodies import AdapterScale, Adapting, B, Body, Many, read
from ferrule.server.completions import NativeBody, NativeDialect, TextBody, TextDialect
from ferrule.server.gate import HEALTH
from ferrule.server.openai_chat import ChatBody, ChatDialect
from ferrule.server.pump import Pump
from ferrule.server.refusals import Refusal
from ferrule.server.responses_answer import ResponsesDialect
from ferrule.server.responses_body import ResponsesBody
from ferrule.server.service import Service

MAX_EMBEDDINGS = 2048
CONVERSATIONS = (
    *("/v1/chat/completions", "/chat/completions", "/apply-template", "/v1/responses"),
    *("/v1/messages", "/v1/messages/count_tokens"),
)
"""The routes that take messages, and so pictures."""

router = APIRouter()


class Tokenize(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: Literal[False] = False


class Detokenize(Body):
    tokens: Many[int]


class Embed(Adapting):
    input: (
        str | Many[int] | Annotated[Many[str] | Many[Many[int]], Field(max_length=MAX_EMBEDDINGS)]
    )
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: None = None


class SlotFile(Adapting):
    filename: str


class AdapterScales(RootModel[Many[AdapterScale]]):
    pass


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


async def _conversation(request: Request, kind: type[B]) -> B:
    return await read(request, kind, _service(request).max_conversation)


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


@router.post("/lora-adapters")
async def scale_adapters(request: Request) -> Response:
    service, body = _service(request), await read(request, AdapterScales)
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


@router.post("/v1/chat/completions")
@router.post("/chat/completions")
async def chat_completions(request: Request) -> Response:
    service, body = _service(request), await _conversation(request, ChatBody)
    return Answer(service, body, body.chat(), ChatDialect(service, body))


@router.post("/v1/responses")
async def responses(request: Request) -> Response:
    service, body = _service(request), await _conversation(request, ResponsesBody)
    return Answer(service, body, body.chat(), ResponsesDialect(service, body))


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    service, body = _service(request), await read(request, TextBody)
    return Answer(service, body, body.only_prompt(), TextDialect(service, body))


@router.post("/completion")
async def completion(request: Request) -> Response:
    service, body = _service(request), await read(request, NativeBody)
    return Answer(service, body, body.only_prompt(), NativeDialect(service, body))


@router.post("/v1/messages")
async def messages(request: Request) -> Response:
    service, body = _service(request), await _conversation(request, MessagesBody)
    return Answer(service, body, body.chat(), MessagesDialect(service, body))


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    service, body = _service(request), await _conversation(request, MessagesBody)

    async def answer() -> Response:
        async with service.opened(body.chat()) as chat:
            ids = await run_in_threadpool(service.render, chat, body.functions(), False)
        return JSONResponse({"input_tokens": len(ids)})

    return Attended.giving(answer)


@router.post("/apply-template")
async def apply_template(request: Request) -> Response:
    service, body = _service(request), await _conversation(request, ChatBody)

    async def answer() -> Response:
        async with service.opened(body.chat()) as chat:
            ids = await run_in_threadpool(service.render, chat, body.tools, False)
        return JSONResponse({"prompt": await run_in_threadpool(service.model.detokenize, ids)})

    return Attended.giving(answer)


@router.post("/v1/audio/speech")
async def speech(request: Request) -> Response:
    alias = _service(request).settings.alias
    raise Refusal(400, f"{alias} is a text model, and cannot speak. Use a speech model.", "model")


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    model, body = _service(request).model, await read(request, Tokenize)

    def answer() -> Response:
        return JSONResponse(
            {"tokens": model.tokenize(body.content, body.add_special, body.parse_special)}
        )

    return await run_in_threadpool(answer)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    model, body = _service(request).model, await read(request, Detokenize)
    return JSONResponse({"content": await run_in_threadpool(model.detokenize, body.tokens)})


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    service, body = _service(request), await read(request, Embed)
    given: Any = body.input
    one = isinstance(given, str) or not given or isinstance(given[0], int)
    texts: list[Prompt] = [given] if one else given

    def encoded(index: int, text: Prompt) -> list[int]:
        check_cancelled()
        try:
            return service.intake.encoded(text)
        except InputError as error:
            raise Refusal(400, f"input.{index}: {error}", "input", Refusal.of(error).kind) from None

    def answer() -> Response:
        ids = [encoded(index, text) for index, text in enumerate(texts)]
        vectors = service.model._embed(ids, check_cancelled, body.scales() or service.scales)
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
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, ids)))
        return JSONResponse(
            {"object": "list", "model": service.settings.alias, "data": data, "usage": usage}
        )

    return Attended.giving(lambda: service.aside(answer))

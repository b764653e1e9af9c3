"""Several chats from asyncio, which share the model's steps: python examples/concurrent_chats.py"""

import asyncio

from ferrule import runtime


async def ask(model: runtime.Model, question: str) -> str:
    messages, reply = [{"role": "user", "content": question}], ""
    # If the task is cancelled, leaving the `with` ends the work.
    with model.chat(messages, stream=True, temperature=0, max_tokens=16) as stream:
        while piece := await asyncio.to_thread(next, stream, None):
            reply += piece.text
    return reply


async def main() -> None:
    questions = [f"What is the capital of {land}?" for land in ("France", "Italy", "Japan")]
    with runtime.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0") as model:
        print(*await asyncio.gather(*(ask(model, question) for question in questions)), sep="\n")


asyncio.run(main())

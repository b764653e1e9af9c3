"""A conversation, streamed: python examples/chat.py"""

import sys

from ferrule import runtime

messages = [{"role": "system", "content": "Answer in one sentence."}]

with runtime.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0") as model:
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        reply = ""
        for piece in model.chat(messages, stream=True, temperature=0, max_tokens=64):
            print(piece.text, end="", flush=True)
            reply += piece.text
        print()
        messages.append({"role": "assistant", "content": reply})

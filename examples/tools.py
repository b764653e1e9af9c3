"""A model calls a function, and is given its result: python examples/tools.py"""

import dataclasses
import json

from ferrule import runtime

DEGREES = {"Oslo": 4, "Cairo": 31}
CITY = {"type": "object", "properties": {"city": {"enum": [*DEGREES]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "temperature", "parameters": CITY}}]

messages: list[dict[str, object]] = [{"role": "user", "content": "How warm is it in Oslo?"}]

with runtime.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0") as model:
    # So small a model must be made to call. A larger one decides for itself.
    asked = model.chat(
        messages, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, temperature=0
    )
    calls = [dataclasses.asdict(call) for call in asked.tool_calls]
    messages.append({"role": "assistant", "content": asked.text, "tool_calls": calls})
    for call in asked.tool_calls:
        degrees = DEGREES[call.arguments["city"]]
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{degrees} °C"})
    answer = model.chat(messages, tools=TOOLS, tool_choice="none", temperature=0, max_tokens=32)
    messages.append({"role": "assistant", "content": answer.text})

print(json.dumps(messages, indent=1))

"""Lays out the reasoning, calls and results of earlier turns as a template expects them."""

from collections.abc import Iterator

from ferrule.text.documents import dumps
from ferrule.text.formats import HARMONY, MISTRAL_THINKING, Format
from ferrule.text.messages import Message
from ferrule.text.tools import Tool, short_id

_INSTRUCTIONS = """You can call these tools, each given with a schema of its arguments:
{tools}

To call a tool, write this and nothing after it:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
The result will come between <tool_response> tags. If you need no tool, just answer."""


def arranged(messages: list[Message], tools: list[Tool], form: Format) -> list[Message]:
    """`messages` are plain ones, and are changed in place."""
    if not form.native:
        messages = _in_words(messages, tools)
    elif form.calls.single:
        messages = list(one_call_each(messages))
    for message in messages:
        if form.calls.trigger == "[TOOL_CALLS]":
            _shorten_ids(message)
        if reasoning := message.get("reasoning_content"):
            _place_reasoning(message, reasoning, form)
    return messages


def _place_reasoning(message: Message, reasoning: str, form: Format) -> None:
    content = message["content"]
    if form.thinking is HARMONY:
        message["thinking"] = reasoning
        if content and "tool_calls" in message:  # Its template takes only one of the two.
            message.update(thinking=f"{reasoning}\n\n{content}", content="")
    elif form.thinking is MISTRAL_THINKING:
        thought = {"type": "thinking", "thinking": reasoning}
        message["content"] = [thought, {"type": "text", "text": content}]


def _shorten_ids(message: Message) -> None:
    """Mistral's templates refuse an id that is not nine letters and digits."""
    holders = [(call, "id") for call in message.get("tool_calls", ())]
    for holder, key in [*holders, (message, "tool_call_id")]:
        if key in holder and not (len(holder[key]) == 9 and holder[key].isalnum()):
            holder[key] = short_id(holder[key].encode(errors="replace"))


def one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Splits a message with several calls, and puts each result behind its own call."""
    waiting: list[Message] = []
    results: list[Message] = []
    for message in [*messages, None]:
        if message and waiting and message["role"] == "tool":
            results.append(message)
            continue
        answers: dict[object, list[Message]] = {}
        for result in results:
            answers.setdefault(result.get("tool_call_id"), []).append(result)
        for single in waiting:
            yield single
            yield from answers.pop(single["tool_calls"][0]["id"], ())
        yield from (result for unmatched in answers.values() for result in unmatched)
        waiting, results = [], []
        if message and len(calls := message.get("tool_calls", ())) > 1:
            blank = {"role": message["role"], "content": ""}
            waiting = [
                (blank if index else message) | {"tool_calls": [call]}
                for index, call in enumerate(calls)
            ]
        elif message:
            yield message


def _in_words(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """Tools, calls and results as ordinary content, for a template that has no place for them."""
    turns: list[tuple[Message, list[str]]] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            content = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": content}
        calls = message.pop("tool_calls", ())
        lines = [message["content"]] if message["content"] or not calls else []
        lines += [f"<tool_call>\n{dumps(call['function'])}\n</tool_call>" for call in calls]
        # Many templates want users and the assistant to take turns.
        if after_result and message["role"] == "user":
            turns[-1][1].extend(lines)
        else:
            turns.append((message, lines))
        after_result = is_result
    worded = [message | {"content": "\n".join(lines)} for message, lines in turns]
    if tools:
        listed = "\n".join(dumps(tool["function"]) for tool in tools)
        # Some templates refuse a system message, so none is added.
        first, instructions = worded[0], _INSTRUCTIONS.format(tools=listed)
        order = 1 if first["role"] in ("system", "developer") else -1
        first["content"] = "\n\n".join([first["content"], instructions][::order])
    return worded

"""A small model of each family's chat format: a template, and a vocabulary with its tags."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from ferrule.text import ChatTemplate, Replies, ReplyOptions, Tokenizer
from tests.text.vocabularies import byte_metadata

END = "<|im_end|>"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
JSON = "{{ call.function.arguments | tojson }}"
NAME = "{{ call.function.name }}"
HY = ":opensource"


def template(thought, call, *, opening="", before="", between="", after="", answer="", lead=""):
    """The blanks are written as expressions, since Jinja2 trims those around a block."""
    source = (
        f"{lead}{TOOLS}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}"
        f"{{% if m.role == 'assistant' %}}:{{% if m.reasoning_content %}}{thought}{{% endif %}}"
        f"{{% if m.content %}}{answer}{{% endif %}}{{% else %}}={{% endif %}}{{{{ m.content }}}}"
        f"{{% if m.tool_calls %}}{before}{{% for call in m.tool_calls %}}{call}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}"
        f"{END}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant:{opening}{{% endif %}}"
    )
    return source.replace("\n", "{{ '\\n' }}")


def tagged(key_open, key_close, value_close):
    return (
        f"{{% for k, v in call.function.arguments.items() %}}{key_open}{{{{ k }}}}{key_close}"
        "{{ v | tojson if v is iterable and v is not string else v }}"
        f"{value_close}{{% endfor %}}"
    )


GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k in v %}{{ k }}:{{ show(v[k]) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
ENVELOPE = f'{{"name": "{NAME}", "arguments": {JSON}}}'
HY_TAGS = ["think", "tool_calls", "tool_call", "arg_key", "arg_value"]

# The template, the control tokens and the other added tokens.
FAMILIES = {
    "hermes": (
        template(THINK, f"<tool_call>\n{ENVELOPE}\n</tool_call>", between="\n"),
        [],
        ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    ),
    "qwen35": (
        template(
            THINK,
            f"<tool_call>\n<function={NAME}>\n"
            + tagged("<parameter=", ">\n", "\n</parameter>\n")
            + "</function>\n</tool_call>",
            opening="<think>\n",
            between="\n",
        ),
        [],
        ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    ),
    "llama": (
        template("", ENVELOPE.replace('"arguments"', '"parameters"'), lead="<|start_header_id|>"),
        ["<|start_header_id|>", "<|python_tag|>"],
        [],
    ),
    "nemo": (
        template("", ENVELOPE, before="[TOOL_CALLS][", between=", ", after="]"),
        ["[TOOL_CALLS]"],
        [],
    ),
    "mistral": (
        template("", f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ call.id }}}}[ARGS]{JSON}"),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        [],
    ),
    "ministral": (
        template(
            "[THINK]{{ m.content[0].thinking }}[/THINK]", f"[TOOL_CALLS]{NAME}[ARGS]{JSON}"
        ).replace(
            "{{ m.content }}", "{{ m.content if m.content is string else m.content[1].text }}"
        ),
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
        [],
    ),
    "gemma4": (
        template(
            "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
            f"<|tool_call>call:{NAME}{{{{ show(call.function.arguments) }}}}<tool_call|>",
            lead=GEMMA_VALUE,
        ),
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
        [],
    ),
    "hy3": (
        template(
            f"<think{HY}>{{{{ m.reasoning_content }}}}</think{HY}>",
            f"<tool_call{HY}>{NAME}<tool_sep{HY}>\n"
            + tagged(f"<arg_key{HY}>", f"</arg_key{HY}>\n<arg_value{HY}>", f"</arg_value{HY}>\n")
            + f"</tool_call{HY}>\n",
            opening=f"<think{HY}>",
            before=f"<tool_calls{HY}>\n",
            after=f"</tool_calls{HY}>",
        ),
        [f"<tool_sep{HY}>", *(f"<{slash}{tag}{HY}>" for tag in HY_TAGS for slash in ("", "/"))],
        [],
    ),
    "harmony": (
        template(
            "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant",
            f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{JSON}",
            answer="<|channel|>final<|message|>",
        ),
        ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|return|>"],
        [],
    ),
    "plain": (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}",
        [],
        [],
    ),
}
REASONERS = ["hermes", "qwen35", "ministral", "gemma4", "hy3", "harmony"]
QUESTION = [{"role": "user", "content": "Well?"}]


def tool(name, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


@dataclass
class Said:
    text: str
    reasoning: str
    calls: list
    streamed: list
    finished: bool


class Speaker:
    """Stands in for a model, and says what it is told to or what chance picks."""

    def __init__(self, metadata, padding=7):
        self.tokenizer = Tokenizer(metadata)
        self.template = ChatTemplate(metadata, self.tokenizer)
        self.vocabulary = self.tokenizer.size + padding
        self.replies = Replies(metadata, self.tokenizer, self.vocabulary)

    def start(self, prompt=None, **given):
        options = ReplyOptions(**given)
        if prompt is not None:
            return self.replies.start(self.tokenizer.encode(prompt), options, chat=False)
        return self.replies.start(
            self.template.encode(QUESTION, tools=options.tools), options, True
        )

    def ids(self, text):
        return self.tokenizer.encode(text, add_special=False)

    def say(self, text, **options):
        """Where a single token is allowed and the text has another, that one is put in."""
        reply, deltas = self.start(**options), []
        for token in self.ids(text) if isinstance(text, str) else text:
            while reply.restricts and not reply.stopped and not reply.allowed()[token]:
                (forced,) = np.flatnonzero(reply.allowed())
                deltas.append(reply.push(int(forced)))
            deltas.append(reply.push(token))
        return gathered(reply, deltas)

    def allows(self, text, **options):
        reply = self.start(**options)
        for token in [*self.ids(text), min(self.tokenizer.end_tokens)]:
            if reply.restricts and not reply.allowed()[token]:
                return False
            reply.push(token)
        return True

    def babble(self, seed, limit=1500, **options):
        """Favours the tokens that close things, or few strings would ever end."""
        random, reply, deltas = np.random.default_rng(seed), self.start(**options), []
        weights = np.ones(self.vocabulary)
        weights[[*self.tokenizer.added.values(), *self.ids('"}],\n<')]] = 25
        while not (reply.ended or reply.stopped) and len(deltas) < limit:
            mask = reply.allowed()
            assert (mask is not None) == reply.restricts
            odds = np.cumsum(weights if mask is None else weights * mask)
            deltas.append(reply.push(int(np.searchsorted(odds, random.random() * odds[-1]))))
        return gathered(reply, deltas)


def gathered(reply, deltas):
    deltas, streamed = [*deltas, reply.flush()], {}
    for piece in (piece for delta in deltas for piece in delta.tool_calls):
        streamed.setdefault((piece.index, piece.id, piece.name), []).append(piece.arguments)
    whole = [piece.id for delta in deltas for piece in delta.tool_calls if piece.whole]
    assert whole == [call.id for call in reply.tool_calls]
    return Said(
        "".join(delta.text for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        [(call.name, call.arguments) for call in reply.tool_calls],
        [(*key, "".join(parts)) for key, parts in streamed.items()],
        reply.ended or reply.stopped,
    )


def family_metadata(name, words=()):
    source, control, user = FAMILIES[name]
    metadata = byte_metadata([END, "<|im_start|>", *control], [*user, *words], eos_token_id=256)
    return metadata | {"tokenizer.chat_template": source}


@cache
def family(name):
    return Speaker(family_metadata(name))

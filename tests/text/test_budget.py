import pytest

from ferrule.errors import InputError
from tests.text.families import END, REASONERS, Speaker, family, gathered, tool
from tests.text.vocabularies import trained_sentencepiece

OPENERS = {
    "hermes": "<think>",
    "ministral": "[THINK]",
    "gemma4": "<|channel>thought",
    "harmony": "<|channel|>analysis<|message|>",
}


def ramble(speaker, opener, unit="z", count=60, **options):
    """A model that says `unit` wherever it may, and otherwise the first token that is allowed."""
    reply, (first, *rest) = speaker.start(**options), speaker.ids(unit)
    deltas, queue = [], speaker.ids(opener)
    while len(deltas) < count and not reply.ended:
        token, *queue = queue or [first, *rest]
        if reply.restricts and not reply.allowed()[token]:
            token, queue = int(reply.allowed().argmax()), []
        deltas.append(reply.push(token))
    return gathered(reply, deltas)


@pytest.mark.parametrize("name", REASONERS)
@pytest.mark.parametrize("budget", [0, 1, 5])
@pytest.mark.parametrize("regex", [None, "ok"])
def test_reasoning_ends_with_the_message_once_its_tokens_are_spent(name, budget, regex):
    options = {"reasoning_budget": budget, "reasoning_budget_message": "Done é.", "regex": regex}
    said = ramble(family(name), OPENERS.get(name, ""), **options)
    assert said.reasoning == "z" * budget + "Done é."
    assert said.text == "ok" if regex else set(said.text) == {"z"}


@pytest.mark.parametrize("name", REASONERS)
def test_a_required_call_follows_a_spent_budget(name):
    options = {"tools": [tool("f")], "tool_choice": "f", "parallel_tool_calls": False}
    said = ramble(family(name), OPENERS.get(name, ""), count=200, reasoning_budget=2, **options)
    assert (said.reasoning, said.calls) == ("zz", [("f", {})])


def test_a_marker_in_the_message_stays_text():
    speaker = family("ministral")
    reply = speaker.start(reasoning_budget=0, reasoning_budget_message="[TOOL_CALLS]")
    tokens = speaker.ids("[THINK]")
    reply.push(tokens[0])
    while reply.restricts:
        tokens.append(int(reply.allowed().argmax()))
        reply.push(tokens[-1])
    spelled = [speaker.tokenizer.decode([token]) for token in tokens]
    assert spelled == ["[THINK]", *"[TOOL_CALLS]", "[/THINK]"]


def test_a_character_is_finished_first():
    assert ramble(family("qwen35"), "", "🦙", reasoning_budget=5).reasoning == "🦙🦙"


def test_bytes_that_finish_no_character_cannot_put_the_end_off():
    speaker = family("qwen35")
    reply = speaker.start(reasoning_budget=1)
    for _ in range(4):
        reply.push(speaker.ids("🦙")[0])
    assert reply.restricts


def test_reasoning_that_ends_in_time_is_left_alone():
    said = family("qwen35").say(f"abc</think>A long answer.{END}", reasoning_budget=4)
    assert (said.reasoning, said.text) == ("abc", "A long answer.")


def test_reasoning_that_is_opened_again_is_closed_at_once():
    options = {"reasoning_budget": 1, "reasoning_budget_message": "!"}
    said = family("hermes").say("<think>a<think>b", **options)
    assert (said.reasoning, said.text) == ("a!", "b")


@pytest.mark.parametrize(
    ("prompt", "text"), [("<think>So", "zz\n</think>\n\nz"), ("<think></think>", "z" * 7)]
)
def test_raw_text_has_a_budget_too(prompt, text):
    assert ramble(family("hermes"), "", count=7, prompt=prompt, reasoning_budget=2).text == text


def test_sentencepiece_adds_no_space_to_the_closing():
    speaker = Speaker(trained_sentencepiece()[1] | {"tokenizer.chat_template": "</think>"})
    options = {"reasoning_budget": 0, "reasoning_budget_message": "The end"}
    said = ramble(speaker, "", "sky", prompt="<think>", **options)
    assert said.text.startswith("The end\n</think>\n\n sky")


def test_a_model_that_does_not_reason_is_within_any_budget():
    assert family("plain").allows("<think>abc", reasoning_budget=0)


@pytest.mark.parametrize(
    "options",
    [
        {"reasoning_budget": -1},
        {"reasoning_budget": 1.5},
        {"reasoning_budget": True},
        {"reasoning_budget": 1, "reasoning_budget_message": 3},
        {"reasoning_budget": 1, "reasoning_budget_message": "So.</think>"},
    ],
)
def test_a_bad_budget_is_refused(options):
    with pytest.raises(InputError, match="reasoning_budget"):
        family("hermes").start(**options)

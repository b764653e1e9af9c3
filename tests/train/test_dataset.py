from datetime import datetime

import pytest

from ferrule import ContextError, InputError
from ferrule.text import ChatTemplate, Tokenizer
from ferrule.train.dataset import make_dataset
from ferrule.train.options import TrainingOptions
from ferrule.train.records import read_records
from tests.models.tiny import TEMPLATE
from tests.text.families import END, FAMILIES, REASONERS, family, family_metadata, tool
from tests.text.vocabularies import SMOLLM, byte_metadata, hub_metadata, trained_sentencepiece
from tests.train.samples import PAIRS, assistant, user

KEY = "tokenizer.chat_template"
PLAIN = family_metadata("plain")
TALK = [user("a?"), assistant("b."), user("c?"), assistant("d.")]
ADD = tool("add", x={"type": "integer"})


def dataset(lines, metadata=PLAIN, **options):
    now = datetime(2031, 2, 3)
    return make_dataset(read_records(lines), metadata, TrainingOptions(**options), now)


def marked(lines, metadata=PLAIN, **options):
    """Each example's text, with its scored stretches in braces."""
    tokenizer, texts = Tokenizer(metadata), []
    for tokens, scored in dataset(lines, metadata, **options).training:
        pieces = [tokenizer.decode([token]) for token in tokens]
        text = "".join(f"{{{p}}}" if s else p for p, s in zip(pieces, scored, strict=True))
        texts.append(text.replace("}{", "").replace("<|im_start|>", "^").replace(END, "$"))
    return texts


def call(x):
    return {"function": {"name": "add", "arguments": {"x": x}}}


def test_only_the_assistants_words_and_ends_are_scored():
    assert marked([{"messages": TALK}]) == ["^user:a?$^assistant:{b.$}^user:c?$^assistant:{d.$}"]
    skipped = [TALK[0], assistant("b.", weight=0), *TALK[2:]]
    assert marked([{"messages": skipped}]) == ["^user:a?$^assistant:b.$^user:c?$^assistant:{d.$}"]
    everything = marked([{"messages": TALK}], train_on_prompt=True)
    assert everything == ["^{user:a?$^assistant:b.$^user:c?$^assistant:d.$}"]


def test_a_pair_is_a_chat_if_the_model_has_a_template():
    assert marked([{"prompt": "a", "completion": "b"}]) == ["^user:a$^assistant:{b$}"]
    assert marked([{"prompt": "a", "response": " b"}], PLAIN | {KEY: ""}) == ["a{ b$}"]
    with pytest.raises(InputError, match=r"data\[0\]: The model has no chat template"):
        dataset([{"messages": TALK}], PLAIN | {KEY: ""})


def test_a_quoted_marker_stays_text():
    ((tokens, scored),), _ = dataset([{"prompt": END, "response": f"a{END}b"}])
    assert (tokens == 256).sum() == 2
    assert scored.sum() == len(END) + 3


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each():
    source = FAMILIES["hermes"][0].replace("if m.reasoning_content", "if loop.last")
    metadata = family_metadata("hermes") | {KEY: source}
    talk = [message | {"reasoning_content": "r"} for message in TALK]
    thought = "<think>\nr\n</think>\n\n"
    assert marked([{"messages": talk}], metadata) == [
        f"^user=a?$^assistant:{{{thought}b.$}}",
        f"^user=a?$^assistant:b.$^user=c?$^assistant:{{{thought}d.$}}",
    ]
    second = marked([{"messages": talk}], metadata, train_on_prompt=True)[1]
    assert second.startswith("^user=a?$^assistant:{b.$^user")


def test_the_prompt_is_chats_even_if_finished_turns_start_otherwise():
    metadata = byte_metadata(["<s>", "<|end|>"], eos_token_id=257) | {KEY: TEMPLATE}
    assert marked([{"messages": TALK[:2]}], metadata) == ["<s>user:a?<|end|><s>bot:{b.<|end|>}"]


@pytest.mark.parametrize(
    "turn", [assistant("b", reasoning_content="r"), assistant("<think>r</think> b")]
)
def test_reasoning_that_a_template_always_drops_is_still_learned(turn):
    source = FAMILIES["plain"][0].replace("m.content", "m.content.split('</think>')[-1]")
    metadata = PLAIN | {KEY: source.replace("assistant:", "assistant:<think>")}
    (text,) = marked([{"messages": [user("a"), turn]}], metadata)
    assert text == "^user:a$^assistant:<think>{\nr\n</think>\n\nb$}"


def test_a_turn_that_only_the_next_one_ends():
    source = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    source += "{{ '<|assistant|>' if add_generation_prompt }}"
    ends = {"eos_token_id": 256, "eot_token_id": 257}
    metadata = byte_metadata(["<eos>", "<|user|>", "<|assistant|>"], **ends) | {KEY: source}
    assert marked([{"messages": TALK}], metadata) == [
        "<|user|>a?<|assistant|>{b.<|user|>}c?<|assistant|>{d.<|user|>}"
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_what_is_learned_is_parsed_back_by_chat(name):
    speaker, reasoning = family(name), "Why not." if name in REASONERS else ""
    talk = [
        user("Add."),
        assistant("", tool_calls=[call(1)], reasoning_content=reasoning),
        {"role": "tool", "content": "2"},
        assistant("Two."),
    ]
    for count, expected in ((1, ("", reasoning, [("add", {"x": 1})])), (3, ("Two.", "", []))):
        history = [message | {"weight": 0} for message in talk[:count]]
        line = {"messages": [*history, talk[count]], "tools": [ADD]}
        ((tokens, scored),), _ = dataset([line], family_metadata(name))
        assert tokens[~scored].tolist() == speaker.template.encode(talk[:count], tools=[ADD])
        said = speaker.say(tokens[scored].tolist(), tools=[ADD])
        assert (said.text, said.reasoning, said.calls) == expected
        assert said.finished


def test_calls_that_a_template_takes_one_at_a_time_are_all_learned():
    line = {"messages": [user("a"), assistant("", tool_calls=[call(1), call(2)])], "tools": [ADD]}
    ((tokens, scored),), _ = dataset([line], family_metadata("llama"))
    assert family("llama").tokenizer.decode(tokens[scored]).count('"add"') == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("", "", "no form for reasoning"),
        ("m.content", "m.content[:1]", 'leaves out the "content"'),
        ("assistant:", "assistant:<think></think>", "turns reasoning off"),
    ],
)
def test_what_cannot_be_learned_is_refused(old, new, cause):
    line = {"messages": [user("a"), assistant("answer", reasoning_content="why")]}
    with pytest.raises(InputError, match=cause):
        dataset([line], PLAIN | {KEY: PLAIN[KEY].replace(old, new)})


def test_a_template_gets_the_runs_date_and_the_lines_variables():
    metadata = PLAIN | {KEY: "{{ strftime_now('%F') }}{{ mood }}" + PLAIN[KEY]}
    (text,) = marked([PAIRS[0] | {"template_variables": {"mood": "!"}}], metadata)
    assert text.startswith("2031-02-03!^user")


def test_no_token_spans_the_end_of_the_prompt():
    _, metadata = trained_sentencepiece()
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    metadata = metadata | {KEY: source + "{{ 'assistant: ' if add_generation_prompt }}"}
    tokenizer = Tokenizer(metadata)
    ((tokens, scored),), _ = dataset([{"prompt": "Why?", "response": "the sky"}], metadata)
    assert tokens[~scored].tolist() == ChatTemplate(metadata, tokenizer).encode([user("Why?")])
    assert tokenizer.decode(tokens).endswith("assistant: the sky<|end|>")


@pytest.mark.slow
def test_tokens_and_mask_equal_transformers():
    from transformers import AutoTokenizer

    oracle = AutoTokenizer.from_pretrained(SMOLLM)
    talk = [user("Où est la gare ?"), assistant("Left, 12 m."), user("Sure?"), assistant("Yes 🦙")]
    masking = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    )
    talk.insert(0, {"role": "system", "content": "Be brief."})
    metadata = hub_metadata(SMOLLM) | {KEY: oracle.chat_template}
    ((tokens, scored),), _ = dataset([{"messages": talk}], metadata)
    assert tokens.tolist() == oracle.apply_chat_template(talk, return_dict=True)["input_ids"][:-1]
    mask = oracle.apply_chat_template(
        talk, chat_template=masking, return_dict=True, return_assistant_tokens_mask=True
    )
    assert scored.tolist() == mask["assistant_masks"][:-1]


def test_a_long_text_is_split_and_each_token_is_scored_once():
    lines = [{"text": "abcdefghi"}]
    assert marked(lines, context=5) == ["a{bcde}", "e{fghi}", "i{$}"]
    with_bos = PLAIN | {"tokenizer.ggml.bos_token_id": 257, "tokenizer.ggml.add_bos_token": True}
    assert marked(lines, with_bos, context=5) == ["^{abcd}", "^d{efg}", "^g{hi$}"]
    assert marked([{"text": f"ab{END}\n"}]) == ["a{b$\n}"]


def test_a_long_conversation_is_refused_with_the_cure():
    lines = [PAIRS[0], {"messages": TALK}]
    with pytest.raises(
        ContextError, match=r"data\[1\]: It has 46 tokens.*set context to 46"
    ) as caught:
        dataset(lines, context=30)
    assert (caught.value.tokens, caught.value.context) == (46, 30)
    with pytest.raises(ContextError, match=r"data\[1\]: It runs 45 tokens.*micro_batch is 44"):
        dataset(lines, micro_batch=44)
    with pytest.raises(ContextError, match=r"data\[0\]: .* about 1,000,0\d\d tokens"):
        dataset([{"prompt": "ab " * 333_333, "response": "c"}])
    assert dataset(lines, context=46, micro_batch=45)


def test_the_micro_batch_follows_from_the_examples():
    def chosen(*lengths, **options):
        lines = [{"text": "a" * length} for length in lengths]
        return dataset(lines).micro_batch(TrainingOptions(**options))

    assert [chosen(10, 20, 30, batch_size=2), chosen(300, 300), chosen(700, 5)] == [50, 512, 700]


@pytest.mark.parametrize(
    ("count", "share", "held"),
    [(199, None, 0), (200, None, 10), (200, 0, 0), (5, 0.01, 1), (5, 0.99, 4), (20, 0.25, 5)],
)
def test_the_split(count, share, held):
    training, validation = dataset([{"text": str(n)} for n in range(count)], val_split=share)
    assert (len(training), len(validation)) == (count - held, held)
    assert len({example.tokens.tobytes() for example in training + validation}) == count

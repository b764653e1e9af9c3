"""Where a template puts a conversation's pictures."""

import pytest

from ferrule import InputError
from ferrule.text import ChatTemplate, Tokenizer
from ferrule.text.messages import plain_messages
from tests.text.vocabularies import byte_metadata

STRINGS = "{% for m in messages %}{{ m.content }};{% endfor %}"
PARTS = (
    "{% for m in messages %}{% for part in m.content %}"
    "{{ '(<image>)' if part.type == 'image' else part.text }}{% endfor %};{% endfor %}"
)
EITHER = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% if m.role == 'system' %}{{ raise_exception('No pictures here.') }}{% endif %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif m.role == 'user' %}(<image>){% endif %}{% endfor %}{% endif %};{% endfor %}"
)


def say(*parts, role="user"):
    """A number stands for a picture."""
    typed = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in parts
    ]
    return {"role": role, "content": typed}


def laid_out(source, *messages, **variables):
    """The prompt with a # for each placeholder, and its pictures."""
    metadata = byte_metadata(["<image>"]) | {"tokenizer.chat_template": source}
    template = ChatTemplate(metadata, tokenizer := Tokenizer(metadata))
    rendered, shown = template.illustrated(messages, "<image>", **variables)
    ids, marker = template.ids(rendered), tokenizer.markers["<image>"]
    text = "".join("#" if id == marker else tokenizer.decode([id]) for id in ids)
    return text, [each.source for each in shown]


@pytest.mark.parametrize(("source", "spelling"), [(STRINGS, "#"), (PARTS, "(#)"), (EITHER, "(#)")])
def test_only_a_picture_becomes_a_placeholder(source, spelling):
    messages = say("<image>\0\x01", 1, "<ima", 2, "ge>"), say("ok"), say(3, role="assistant")
    expected = "<image>\0\x01#<ima#ge>;ok;#;".replace("#", spelling)
    assert laid_out(source, *messages) == (expected, [1, 2, 3])
    assert laid_out(source, say("Hi")) == ("Hi;", [])


def test_a_picture_goes_where_its_message_does():
    backwards = STRINGS.replace("messages", "messages | reverse")
    assert laid_out(backwards, say("a", 1), say("b", 2)) == ("b#;a#;", [2, 1])
    text, shown = laid_out(PARTS, say("a"), say(1, role="tool"))
    assert (text, shown) == ("a;<tool_response>\n(#)\n</tool_response>;", [1])


def test_a_picture_is_never_dropped():
    with pytest.raises(InputError, match="leaves out a message that has a picture"):
        laid_out("{{ messages[-1].content }}", say(1), say("b"))
    with pytest.raises(InputError, match="No pictures here"):
        laid_out(EITHER, say(1, role="system"))


@pytest.mark.parametrize("wrap", [str, lambda url: {"url": url}])
def test_an_image_url_must_be_a_data_url(wrap):
    def parts(url):
        message = {"role": "user", "content": [{"type": "image_url", "image_url": wrap(url)}]}
        return plain_messages(plain_messages([message]))[0]["content"]

    assert parts("data:;base64,AA") == [{"type": "image", "image": "data:;base64,AA"}]
    with pytest.raises(InputError, match="fetches none"):
        parts("photo.jpg")

from playwright.sync_api import expect

ALWAYS = {"model", "messages", "chat_template_kwargs", "stream", "sse_ping_interval"}


def sampling(completion):
    return {name: value for name, value in completion.body.items() if name not in ALWAYS}


def thinks(completion):
    return completion.body["chat_template_kwargs"]["enable_thinking"]


def test_the_users_choice_beats_a_default_and_what_is_unset_is_not_sent(front, visit):
    front.answers["/ui-config"] = {"temperature": 0.5, "top_k": 5, "systemMessage": "Be brief."}
    tab = visit()
    asked = tab.exchange("One", "A")
    assert sampling(asked) == {"temperature": 0.5, "top_k": 5}
    assert asked.turns[0] == ("system", "Be brief.")
    tab.button("Settings").click()
    tab.field("System message").fill("")
    tab.field("Temperature").fill("0")
    tab.field("Top p").fill("2")
    tab.button("Done").click()
    expect(tab.field("Top p")).to_be_focused()
    tab.reload()
    asked = tab.exchange("Two", "B")
    assert (sampling(asked), asked.turns[0]) == ({"temperature": 0, "top_k": 5}, ("user", "One"))
    tab.button("Settings").click()
    tab.button("Restore defaults").click()
    expect(tab.field("Temperature")).to_have_value("0.5")


def test_display_defaults(front, visit):
    front.answers["/ui-config"] = {
        "showThoughtInProgress": True,
        "showMessageStats": False,
        "renderUserContentAsMarkdown": True,
    }
    tab = visit()
    asked = tab.send("**One**")
    expect(tab.questions.locator("strong")).to_have_text("One")
    asked.say(reasoning_content="Hm")
    expect(tab.last.get_by_text("Hm")).to_be_visible()
    tab.finish(asked, "A")
    expect(tab.last.get_by_text("Hm")).to_be_hidden()
    expect(tab.last.get_by_text("tokens/s")).to_be_hidden()
    tab.button("Settings").click()
    tab.field("Show my text as Markdown").uncheck()
    expect(tab.questions).to_have_text("**One**")
    expect(tab.page.locator("body")).to_have_css("background-color", "rgb(253, 252, 250)")
    tab.page.emulate_media(color_scheme="dark")
    expect(tab.page.locator("body")).to_have_css("background-color", "rgb(27, 26, 25)")


def test_a_conversations_own_choice_of_thinking_wins(tab):
    tab.field("Thinking").uncheck()
    assert not thinks(tab.exchange("Off", "A"))
    tab.button("New conversation").click()
    assert thinks(tab.exchange("Default", "B"))
    tab.reload()
    tab.stored.get_by_text("Off").click()
    expect(tab.field("Thinking")).not_to_be_checked()
    tab.field("Thinking").check()
    tab.button("Settings").click()
    tab.field("Think by default").uncheck()
    tab.button("Done").click()
    assert thinks(tab.exchange("Again", "C"))
    tab.stored.get_by_text("Default").click()
    expect(tab.field("Thinking")).not_to_be_checked()


def test_quoted_damaged_and_unknown_settings_are_read_or_left_alone(tab):
    stored = {
        "ferrule.v1.enableThinking": '"false"',
        "ferrule.v1.temperature": '"hot"',
        "ferrule.v1.top_k": "3",
        "ferrule.v1.systemMessage": "{",
        "ferrule.v1.mcpServers": '[null, {"id": 1}]',
        "ferrule.v1.later": "1",
        "ferrule.v2.theme": "{}",
    }
    tab.page.evaluate("(stored) => void Object.assign(localStorage, stored)", stored)
    tab.reload()
    asked = tab.exchange("One", "A")
    assert (thinks(asked), sampling(asked), len(asked.turns)) == (False, {"top_k": 3}, 1)
    tab.button("Settings").click()
    tab.field("Show tokens per second").uncheck()
    stored["ferrule.v1.showMessageStats"] = "false"
    assert tab.page.evaluate("({ ...localStorage })") == stored

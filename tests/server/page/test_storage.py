import random

from playwright.sync_api import expect

DAMAGE = """(conversations, messages) => {
  conversations.put({ id: "broken", title: 7 });
  conversations.put({ id: "c", title: "Kept", updated: 1, leaf: "gone", later: true });
  const sound = { conversation: "c", role: "user", reasoning: "", calls: [] };
  messages.put({ ...sound, id: "a", parent: null, created: 1, content: null });
  messages.put({ ...sound, id: "b", parent: "a", created: 2, content: "Orphan" });
  messages.put({ ...sound, id: "c", parent: "c", created: 3, content: "Loop" });
}"""
UPGRADE = """() => new Promise((resolve) => {
  indexedDB.open("ferrule", 3).onsuccess = ({ target }) => resolve(target.result.close());
})"""


def contents(tab):
    return sorted(message["content"] for message in tab.records()[1])


def test_two_tabs_lose_nothing_of_each_others(tab, visit):
    tab.exchange("One", "A")
    tab.saved()
    other = visit(tab.page.url)
    mine = tab.send("Two")
    expect(other.questions).to_have_text(["One", "Two"])
    other.button("Regenerate").first.click()
    other.finish(other.front.asked(), "A2")
    other.field("Thinking").uncheck()
    tab.finish(mine, "B")
    expect(tab.answers).to_have_text(["A", "B"])
    expect(tab.page.locator(".branches:not(:empty)")).to_have_text("1 / 2")
    expect(tab.field("Thinking")).not_to_be_checked()
    tab.saved()
    assert contents(other) == ["A", "A2", "B", "One", "Two"]

    other.button("Delete One").click()
    expect(tab.stored).to_have_count(0)
    assert tab.records() == [[], []]
    tab.exchange("Three", "C")
    expect(other.stored).to_have_text(["One"])
    tab.saved()
    assert contents(other) == ["A", "A2", "B", "C", "One", "Three", "Two"]


def test_a_conversation_deleted_during_its_reply_stays_deleted(tab):
    tab.send("One").say("Half")
    with tab.page.expect_event("requestfailed"):
        tab.button("Delete One").click()
    tab.exchange("Two", "B")
    tab.saved()
    assert contents(tab) == ["B", "Two"]


def test_what_does_not_fit_is_kept_and_written_once_there_is_room(devtools, front, visit):
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": front.url, "quotaSize": 40_000})
    tab, big = visit(), random.Random(0).randbytes(30_000).hex()
    tab.exchange("Old", "A")
    tab.button("New conversation").click()
    asked = tab.send("New")
    asked.say(reasoning_content=big)
    tab.finish(asked, "B")
    expect(tab.notices).to_contain_text("storage is full")
    tab.stored.get_by_text("Old").click()
    expect(tab.answers).to_have_text(["A"])
    tab.stored.get_by_text("New").click()
    expect(tab.answers).to_have_text(["B"])
    assert "B" not in contents(tab)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": front.url})
    tab.button("Delete Old").click()
    expect(tab.notices).to_be_empty()
    assert contents(tab) == ["B", "New"]


def test_damaged_and_newer_records_are_left_as_they_are(tab):
    headers, messages = tab.database(DAMAGE)
    tab.reload()
    expect(tab.notices).to_contain_text("damaged")
    tab.stored.click()
    expect(tab.questions).to_have_text(["Loop"])
    tab.button("Previous branch").click()
    assert tab.exchange("More", "A").turns == [("user", "Orphan\n\nMore")]
    tab.saved()
    after = tab.records()
    assert (after[0][0], after[0][1]["later"]) == (headers[0], True)
    assert all(message in after[1] for message in messages)

    tab.page.evaluate(UPGRADE)
    tab.reload()
    expect(tab.notices).to_contain_text("a newer version of Ferrule")
    tab.exchange("Still works", "B")
    assert tab.records() == after

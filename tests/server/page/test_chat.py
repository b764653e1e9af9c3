import json

from playwright.sync_api import expect

from tests.server.page.tab import Tab

HTML = "<img src=x onerror=alert(1)><script>alert(2)</script>"
SEED = """(conversations, messages, count) => {
  const conversation = `long${count}`;
  conversations.put({ id: conversation, title: "Long", updated: 1 });
  for (let n = 0; n < count; n++) {
    const place = { conversation, id: `m${n}`, parent: n ? `m${n - 1}` : null, created: n };
    const role = n % 2 ? "assistant" : "user";
    messages.put({ ...place, role, content: "*a*", reasoning: "", calls: [], finish: "stop" });
  }
}"""
SHRINK_THEN_GROW = """(node) => new Promise((resolve) => {
  const observer = new ResizeObserver(() => {
    observer.disconnect();
    node.style.paddingTop = "900px";  // After this frame's layout, before its scroll event.
    resolve();
  });
  requestAnimationFrame(() => {
    node.style.paddingTop = "0";
    observer.observe(node.parentNode);
  });
})"""


def test_an_answer_streams_with_its_reasoning_folded(tab, context):
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    asked = tab.send(HTML)
    assert asked.body == {
        "model": "tiny",
        "messages": [{"role": "user", "content": HTML}],
        "chat_template_kwargs": {"enable_thinking": True},
        "stream": True,
        "sse_ping_interval": 1,
    }
    asked.parts.put(b":\n\n")
    asked.say(reasoning_content=f"Hm {HTML}")
    expect(tab.last.locator("summary")).to_have_text("Thinking…")
    expect(tab.last).to_have_attribute("aria-busy", "true")
    expect(tab.last.get_by_text("Hm")).to_be_hidden()
    for byte in 'data: {"choices":[{"delta":{"content":"é\\n```py\\na"}}]}\r\n\r\n'.encode():
        asked.parts.put(bytes([byte]))
    tab.button("Copy code").focus()
    asked.end(f" = 1\n```\n{HTML}")
    expect(tab.last).to_contain_text("7 tokens · 41.3 tokens/s")
    expect(tab.answers).to_have_text(f"épya = 1{HTML}")
    expect(tab.button("Copy code")).to_be_focused()
    tab.page.keyboard.press("Enter")
    expect(tab.page.locator("#announcer")).to_have_text("Copied.")
    assert tab.page.evaluate("navigator.clipboard.readText()") == "a = 1"
    tab.last.get_by_text("Reasoning").click()
    expect(tab.last.get_by_text(f"Hm {HTML}")).to_be_visible()
    expect(tab.stored).to_have_text([HTML])
    expect(tab.page.locator(":is(#transcript, #conversations) :is(img, script)")).to_have_count(0)


def test_stopping_hangs_up_and_keeps_what_came(tab):
    tab.send("One").say("Half")
    expect(tab.answers).to_have_text("Half")
    with tab.page.expect_event("requestfailed"):
        tab.button("Stop").click()
    expect(tab.last).to_contain_text("Stopped.")
    expect(tab.prompt).to_be_focused()
    assert tab.send("Two").turns == [("user", "One"), ("assistant", "Half"), ("user", "Two")]
    tab.prompt.press("Escape")
    expect(tab.last).to_contain_text("Stopped.")


def test_a_double_click_does_not_undo_itself(tab, front):
    tab.prompt.fill("One")
    tab.button("Send").dblclick()
    tab.finish(front.asked(), "A")
    tab.send("Two")
    tab.prompt.fill("Draft")
    tab.button("Stop").dblclick()
    expect(tab.last).to_contain_text("Stopped.")
    expect(tab.prompt).to_have_value("Draft")


def test_an_input_method_keeps_its_keys(tab):
    def compose(field):
        field.fill("にほ")
        for key in ("Enter", "Escape"):
            field.dispatch_event("keydown", {"key": key, "isComposing": True})
            field.dispatch_event("keydown", {"key": key, "keyCode": 229})
        expect(field).to_have_value("にほ")

    compose(tab.prompt)
    asked = tab.send("One")
    compose(tab.prompt)
    tab.finish(asked, "A")
    tab.button("Edit").click()
    compose(tab.field("Edited message"))
    tab.field("Edited message").press("Escape")
    expect(tab.questions).to_be_visible()


def test_enter_adds_a_line_on_a_touch_screen(tab, context, front):
    context.new_cdp_session(tab.page).send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    tab.prompt.press_sequentially("a\nb")
    tab.button("Send").dispatch_event("click")
    assert front.asked().turns == [("user", "a\nb")]


def test_the_end_stays_in_view_when_text_shrinks_and_grows(tab):
    tab.send("One").end("Line\n\n" * 30 + "End")
    tab.idle()
    tab.last.evaluate("(node) => void (node.style.paddingTop = '300px')")
    expect(tab.last.get_by_text("End")).to_be_in_viewport()
    tab.last.evaluate(SHRINK_THEN_GROW)
    expect(tab.last.get_by_text("End")).to_be_in_viewport()


def test_edits_and_second_answers_are_branches(tab, front):
    tab.exchange("One", "A")
    tab.exchange("Two", "B")
    tab.button("Regenerate").last.click()
    assert tab.finish(front.asked(), "C").turns[-1] == ("user", "Two")
    tab.button("Edit").first.click()
    tab.field("Edited message").fill("Uno")
    tab.field("Edited message").press("Enter")
    assert tab.finish(front.asked(), "D").turns == [("user", "Uno")]
    expect(tab.answers).to_have_text(["D"])

    tab.button("Previous branch").click()
    expect(tab.answers).to_have_text(["A", "C"])
    expect(tab.button("Previous branch").first).to_be_focused()
    tab.button("Previous branch").last.click()
    tab.reload()
    expect(tab.answers).to_have_text(["A", "B"])
    expect(tab.page.locator(".branches:not(:empty)")).to_have_text(["1 / 2", "1 / 2"])


def test_each_failure_is_explained_and_the_conversation_goes_on(tab):
    error = tab.last.locator(".error")
    tab.send("One").refuse(429, "Too many.")
    expect(error).to_have_text("Too many.")
    tab.send("Two").event({"error": {"message": "Device lost."}})
    expect(error).to_have_text("Device lost.")
    asked = tab.send("Three")
    assert asked.turns == [("user", "One\n\nTwo\n\nThree")]
    asked.say("Half")
    asked.hang_up()
    expect(error).to_contain_text("The connection broke")
    expect(tab.answers.last).to_have_text("Half")
    tab.send("Four").end("Long", reason="length")
    expect(tab.last).to_contain_text("Cut off")
    tab.page.route("**/completions", lambda route: route.abort())
    tab.button("Regenerate").last.click()
    expect(error).to_contain_text("The server cannot be reached")


def test_a_router_may_be_silent_while_it_loads_but_a_stream_may_not(browser, front):
    models = [{"id": name, "status": {"value": "unloaded"}} for name in "abc"]
    models[1]["status"]["value"] = "loaded"
    front.answers["/v1/models"] = {"data": models}
    tab = Tab(browser.new_page(), front)  # In a context of its own, as the clock cannot be undone.
    tab.page.clock.install()
    tab.page.goto(front.url)
    tab.idle()
    picker = tab.page.get_by_role("combobox", name="Model")
    expect(picker).to_have_value("b")
    picker.select_option("c")
    asked = tab.send("Hi")
    assert asked.body["model"] == "c"
    tab.page.clock.fast_forward("10:00")
    expect(tab.last).to_contain_text("Waiting for the model")
    models[2]["status"]["value"] = "loaded"
    asked.say("Half")
    expect(tab.answers).to_have_text("Half")
    tab.page.clock.fast_forward("10:00")  # As when a dialog has held the page still.
    asked.say(" more")
    expect(tab.answers).to_have_text("Half more")
    tab.page.clock.run_for("00:16")
    expect(tab.last).to_contain_text("The server was silent")
    expect(picker.locator("option")).to_have_text(["a (unloaded)", "b (loaded)", "c (loaded)"])
    tab.reload()
    expect(picker).to_have_value("c")
    tab.page.close()


def test_a_reply_goes_on_while_another_conversation_is_open(tab):
    first = tab.send("One")
    tab.button("New conversation").click()
    tab.exchange("Two", "B")
    first.say("A")
    tab.stored.get_by_text("One").click()
    expect(tab.answers).to_have_text(["A"])
    first.end(" and more")
    expect(tab.answers).to_have_text(["A and more"])
    tab.page.go_back()
    expect(tab.answers).to_have_text(["B"])


def test_work_per_token_does_not_depend_on_the_history(tab, context, front):
    profiler = context.new_cdp_session(tab.page)
    profiler.send("Profiler.enable")
    profiler.send("Profiler.startPreciseCoverage", {"callCount": True, "detailed": True})
    tab.reload()

    def blocks_run(history):
        tab.database(SEED, history)
        tab.page.goto(f"{front.url}/#long{history}")
        expect(tab.page.locator("article")).to_have_count(history)
        asked = tab.send("Go")
        assert len(asked.turns) == history + 1
        tab.records()  # It waits for the page's own writes.
        profiler.send("Profiler.takePreciseCoverage")
        for count in range(1, 6):
            asked.say("x")
            expect(tab.answers.last).to_have_text("x" * count)
        scripts = profiler.send("Profiler.takePreciseCoverage")["result"]
        asked.end()
        tab.idle()
        ours = [f for script in scripts if "/page/" in script["url"] for f in script["functions"]]
        return sum(block["count"] for function in ours for block in function["ranges"])

    # One pass over the history for each token would add 1,500. The slack is for periodic saves.
    assert 50 < blocks_run(300) < blocks_run(2) + 750


def test_a_phone_shows_everything_within_its_width(tab):
    tab.page.set_viewport_size({"width": 360, "height": 640})
    wide = "w" * 300
    tab.send(wide).end(f"{wide}\n```\n{wide}\n```\n|{wide}|\n|-|\n\n" + "Line\n\n" * 30 + "End")
    expect(tab.last.get_by_text("End")).to_be_in_viewport()
    expect(tab.button("Send")).to_be_in_viewport(ratio=1)
    overflows = "(nodes) => nodes.map((node) => node.scrollWidth > node.clientWidth)"
    assert tab.page.locator("html, #scroller").evaluate_all(overflows) == [False, False]
    expect(tab.stored).to_be_hidden()
    tab.button("Conversations").click()
    expect(tab.stored).to_be_visible()
    tab.stored.click()
    expect(tab.stored).to_be_hidden()

    with tab.page.expect_download() as download:
        tab.button("Export conversation").click()
    exported = json.loads(download.value.path().read_text())
    assert (exported["version"], exported["messages"][0]["content"]) == (2, wide)

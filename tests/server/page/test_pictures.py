import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.media.files import data_url, noise, saved

CAT, DOG = saved(noise(20, 30)), saved(noise(30, 20, seed=1))
MODELS = [
    {"id": "seer", "architecture": {"input_modalities": ["text", "image"]}},
    {"id": "blind", "architecture": {"input_modalities": ["text"]}},
]
HAND_OVER = """(target, [kind, name, bytes, texts]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
  for (const type of texts) data.setData(type, "words");
  const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
  return !target.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""
VERSION_1 = """() => new Promise((resolve) => {
  const request = indexedDB.open("ferrule", 1);
  request.onupgradeneeded = ({ target: { result } }) => {
    const header = { id: "c", title: "Old", updated: 1, leaf: "a" };
    const place = { conversation: "c", id: "a", parent: null, created: 1 };
    const message = { ...place, role: "user", content: "Old", reasoning: "", calls: [] };
    result.createObjectStore("conversations", { keyPath: "id" }).put(header);
    result.createObjectStore("messages", { keyPath: ["conversation", "id"] }).put(message);
  };
  request.onsuccess = () => resolve(request.result.close());
})"""
STORED = """() => new Promise((resolve) => {
  indexedDB.open("ferrule").onsuccess = ({ target: { result } }) => {
    const request = result.transaction("pictures").objectStore("pictures").getAll();
    request.onsuccess = () => resolve(request.result.map(({ blob }) => blob.size));
    result.close();
  };
})"""


@pytest.fixture
def front(front):
    front.answers["/v1/models"] = {"data": MODELS}
    return front


def choose(tab, files):
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Attach pictures").click()
    kinds = {name: "image/jpeg" if name.endswith("jpg") else "image/png" for name in files}
    chooser.value.set_files([{"name": x, "mimeType": kinds[x], "buffer": files[x]} for x in files])


def hand_over(tab, kind, name, data, texts=()):
    """Whether the page took it from the browser."""
    return tab.prompt.evaluate(HAND_OVER, [kind, name, [*data], [*texts]])


def widths(tab, where, expected):
    """Of the pictures as they were decoded, so one that is broken has none."""
    images = tab.page.locator(f"{where} img")
    expect(images).to_have_count(len(expected))
    for index, width in enumerate(expected):
        expect(images.nth(index)).to_have_js_property("naturalWidth", width)


def parts(*given):
    return [
        {"type": "text", "text": x}
        if isinstance(x, str)
        else {"type": "image_url", "image_url": {"url": data_url(x)}}
        for x in given
    ]


def test_pictures_are_attached_sent_kept_edited_exported_and_deleted(tab):
    choose(tab, {"<b>cat.png": CAT, "notes.png": b"text", "gone.png": DOG})
    expect(tab.notices).to_contain_text("notes.png is not a picture")
    assert hand_over(tab, "paste", "pasted.png", DOG)
    assert not hand_over(tab, "paste", "cells.png", DOG, ["text/plain", "text/html"])
    assert hand_over(tab, "dragover", "dropped.png", CAT)
    assert hand_over(tab, "drop", "dropped.png", CAT)
    tab.button("Remove gone.png").click()
    widths(tab, "#composer", [30, 20, 30])
    first = ("user", parts(CAT, DOG, CAT, "Which\0?"))
    assert tab.exchange("Which\0?", "A").turns == [first]
    widths(tab, "#composer", [])

    tab.reload()
    widths(tab, "#transcript", [30, 20, 30])
    assert tab.exchange("Why?", "B").turns == [first, ("assistant", "A"), ("user", "Why?")]
    tab.button("Edit").first.click()
    tab.button("Remove <b>cat.png").click()
    tab.field("Edited message").fill("")
    tab.button("Save and send").click()
    assert tab.finish(tab.front.asked(), "C").turns == [("user", parts(DOG, CAT))]
    with tab.page.expect_download() as download:
        tab.button("Export conversation").click()
    exported = json.loads(download.value.path().read_text())
    listed = exported["messages"][0]["pictures"]
    assert [exported["pictures"][x["id"]] for x in listed] == [*map(data_url, (CAT, DOG, CAT))]
    tab.saved()
    assert sorted(tab.page.evaluate(STORED)) == sorted(map(len, (CAT, DOG, CAT)))
    tab.page.get_by_role("button", name="Delete Which").click()
    expect(tab.stored).to_have_count(0)
    assert tab.page.evaluate(STORED) == []


def test_a_model_that_cannot_see_is_offered_and_sent_no_picture(tab):
    choose(tab, {"cat.png": CAT})
    tab.exchange("", "A")
    expect(tab.stored).to_have_text(["cat.png"])
    choose(tab, {"dog.png": DOG})
    tab.page.get_by_role("combobox", name="Model").select_option("blind")
    expect(tab.button("Attach pictures")).to_be_hidden()
    tab.prompt.fill("And?")
    tab.prompt.press("Enter")
    expect(tab.notices).to_have_text("blind cannot see pictures.")
    tab.button("Remove dog.png").click()
    assert hand_over(tab, "drop", "dog.png", DOG)
    expect(tab.notices).to_have_text("blind cannot see pictures.")
    assert tab.exchange("And?", "B").turns[::2] == [
        ("user", "[image left out]\n"),
        ("user", "And?"),
    ]
    expect(tab.notices).to_contain_text("does not get the pictures")


def test_the_oldest_pictures_give_way_before_the_server_would_refuse_them(tab):
    for count in 16, 16, 1:
        choose(tab, {f"{number}.png": CAT for number in range(count)})
        expect(tab.page.locator("#composer img")).to_have_count(count)
        turns = tab.exchange("More", "A").turns
    assert turns[0] == ("user", parts("[image left out]\n", *[CAT] * 15, "More"))
    expect(tab.notices).to_contain_text("only the last 32 pictures")


def test_a_large_photo_is_sent_smaller_and_upright(tab):
    photo, exif = Image.new("RGB", (4096, 2304), "blue"), Image.Exif()
    photo.paste("red", (0, 0, 2048, 2304))
    exif[0x0112] = 6
    choose(tab, {"photo.jpg": saved(photo, "JPEG", exif=exif)})
    [(_, content)] = tab.exchange("What?", "A").turns
    sent = Image.open(io.BytesIO(base64.b64decode(content[0]["image_url"]["url"].split(",")[1])))
    assert sent.size == (1536, 2730) and not sent.getexif()
    assert np.allclose(np.asarray(sent)[[0, -1], 0], [[255, 0, 0], [0, 0, 255]], atol=4)


def test_a_picture_that_does_not_fit_costs_no_text(devtools, front, visit):
    # It would fit, but leave too little for what is said next.
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": front.url, "quotaSize": 1_200_000})
    tab, big = visit(), saved(noise(400, 400))
    tab.exchange("Old", "A")
    tab.button("New conversation").click()
    choose(tab, {"big.png": big})
    tab.exchange("One", "A")
    expect(tab.notices).to_contain_text("New pictures are only in this tab")
    assert tab.exchange("Two", "B").turns[0] == ("user", parts(big, "One"))
    other = visit(tab.page.url)
    expect(other.answers).to_have_text(["A", "B"])
    expect(other.page.get_by_text("big.png is not stored.")).to_be_visible()
    assert other.exchange("Three", "C").turns[0] == ("user", "[image left out]\nOne")
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": front.url})
    tab.button("Delete Old").click()
    expect(tab.notices).to_be_empty()
    other.reload()
    widths(other, "#transcript", [400])


def test_what_version_1_stored_still_opens_and_takes_pictures(context, front, visit):
    earlier = context.new_page()
    earlier.goto(f"{front.url}/ui-config")
    earlier.evaluate(VERSION_1)
    tab = visit(f"{front.url}/#c")
    expect(tab.questions).to_have_text(["Old"])
    choose(tab, {"cat.png": CAT})
    assert tab.exchange("New", "A").turns == [("user", parts("Old", "\n\n", CAT, "New"))]
    tab.reload()
    widths(tab, "#transcript", [30])
    expect(tab.notices).to_be_empty()

"""The chat page in one browser tab, worked as a user would: by roles and labels."""

from playwright.sync_api import expect


class Tab:
    def __init__(self, page, front=None):
        self.page = page
        self.front = front
        self.prompt = page.get_by_label("Message", exact=True)
        self.questions = page.locator("article.user .bubble")
        self.answers = page.locator("article.assistant > .markdown")
        self.last = page.locator("article").last
        self.notices = page.locator("#notices")
        self.stored = page.get_by_role("navigation").get_by_role("link")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def idle(self):
        self.page.wait_for_function("() => document.querySelector('#send:enabled:not([hidden])')")

    def saved(self):
        """The page objects to being closed for as long as it has something to write."""
        closing = "() => dispatchEvent(new Event('beforeunload', { cancelable: true }))"
        self.page.wait_for_function(closing)

    def reload(self):
        self.saved()
        self.page.reload()
        self.idle()

    def send(self, text):
        self.prompt.fill(text)
        self.prompt.press("Enter")
        return self.front and self.front.asked()

    def finish(self, completion, answer):
        completion.end(answer)
        expect(self.answers.last).to_have_text(answer)
        self.idle()
        return completion

    def exchange(self, question, answer):
        return self.finish(self.send(question), answer)

    def database(self, script, argument=None):
        """Runs `script(conversations, messages, argument)`, and gives all that is then stored."""
        return self.page.evaluate(_IN_DATABASE.replace("SCRIPT", script), argument)

    def records(self):
        return self.database("() => {}")


_IN_DATABASE = """async (argument) => {
  const request = indexedDB.open("ferrule");
  await new Promise((resolve) => (request.onsuccess = resolve));
  const database = request.result;
  const names = ["conversations", "messages"];
  const transaction = database.transaction(names, "readwrite");
  const stores = names.map((name) => transaction.objectStore(name));
  (SCRIPT)(...stores, argument);
  const all = stores.map((store) => store.getAll());
  await new Promise((resolve) => (transaction.oncomplete = resolve));
  database.close();
  return all.map(({ result }) => result);
}"""

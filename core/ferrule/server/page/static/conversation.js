// A conversation is a tree of messages. An edit or a second answer is a sibling of the first.

/** `crypto.randomUUID` is missing over plain HTTP. */
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint32Array(3)), (n) => n.toString(36)).join("");
}

export class Conversation {
  /** id, title, updated, leaf, and the switches `thinking` and `tools` once they are chosen. */
  header;
  messages = new Map();
  /** Blobs by id. A message lists the `id` and `name` of its own, and an edit shares them. */
  pictures = new Map();
  /** The ids of the pictures that the store has yet to write. */
  unsavedPictures = new Set();
  /** The rest that it has yet to write. */
  unsaved = { header: {}, messages: new Set() };
  /** The reply that this tab is writing, if any. */
  turn = null;
  /** Called with the message that a token was added to, or with nothing for any other change. */
  onchange = () => {};
  #children = new Map();
  #own = new Set(); // Only the tab that made a message ever changes it.

  constructor(id = newId()) {
    this.header = { id, title: "", updated: 0 };
  }

  update(fields) {
    Object.assign(this.header, fields);
    Object.assign(this.unsaved.header, fields);
  }

  add(parent, fields) {
    // Whatever the clock does, a message is younger than its parent and its siblings.
    const elder = this.#children.get(parent?.id ?? null)?.at(-1) ?? parent;
    const created = Math.max(Date.now(), (elder?.created ?? 0) + 1);
    const place = { conversation: this.header.id, id: newId(), parent: parent?.id ?? null };
    const message = { ...place, created, content: "", reasoning: "", calls: [], ...fields };
    this.#link(message);
    this.#own.add(message.id);
    this.unsaved.messages.add(message);
    const words = message.content.trim() || (message.pictures?.[0].name ?? "");
    const title = this.header.title || words.slice(0, 80).replace(/\s+/g, " ");
    this.update({ title, updated: Date.now(), leaf: message.id });
    return message;
  }

  /** Each picture is `{id, name, blob}`. */
  ask(parent, content, pictures) {
    for (const { id, blob } of pictures) {
      if (!blob || this.pictures.has(id)) continue;
      this.pictures.set(id, blob);
      this.unsavedPictures.add(id);
    }
    const listed = pictures.length && { pictures: pictures.map(({ id, name }) => ({ id, name })) };
    return this.add(parent, { role: "user", content, ...listed });
  }

  /** One that could not be stored has no blob. */
  picturesOf(message) {
    return (message.pictures ?? []).map((each) => ({ ...each, blob: this.pictures.get(each.id) }));
  }

  /** Takes in what is stored, which other tabs may have added to. This tab keeps its branch. */
  merge(header, messages, pictures) {
    for (const { id, blob } of pictures) if (!this.pictures.has(id)) this.pictures.set(id, blob);
    const leaf = this.header.leaf ?? header?.leaf;
    Object.assign(this.header, header, this.unsaved.header, { leaf });
    for (const message of messages) {
      const known = JSON.stringify(this.messages.get(message.id)) === JSON.stringify(message);
      if (!known && !this.#own.has(message.id)) this.messages.set(message.id, message);
    }
    const all = [...this.messages.values()].sort((a, b) => a.created - b.created);
    this.messages.clear();
    this.#children.clear();
    for (const message of all) this.#link(message);
  }

  /** A message whose parent is lost starts a branch at the top, so it can still be read. */
  parentOf(message) {
    const parent = this.messages.get(message.parent);
    return parent?.created < message.created ? parent : null;
  }

  siblingsOf(message) {
    return this.#children.get(this.parentOf(message)?.id ?? null);
  }

  /** From the first message to this one. */
  pathTo(message) {
    const path = [];
    for (; message; message = this.parentOf(message)) path.push(message);
    return path.reverse();
  }

  /** The branch on show: to the chosen message, and on through the newest replies. */
  path() {
    let last = this.messages.get(this.header.leaf);
    for (let next; (next = this.#children.get(last?.id ?? null)); ) last = next.at(-1);
    return this.pathTo(last);
  }

  #link(message) {
    const parent = this.parentOf(message)?.id ?? null;
    if (!this.#children.has(parent)) this.#children.set(parent, []);
    this.#children.get(parent).push(message);
    this.messages.set(message.id, message);
  }
}

// Keeps conversations in IndexedDB.
//
// Each message is a record of its own, and a header is changed field by field, so two tabs cannot
// overwrite each other. What cannot be written stays in memory and goes with the next write. What
// cannot be read is left as it is. Pictures are written apart from text and after it, so one that
// does not fit costs no message.

import { Conversation } from "./conversation.js";
import { dismiss, notify } from "./notices.js";

export const VERSION = 2;

const STORES = {
  conversations: "id",
  messages: ["conversation", "id"],
  pictures: ["conversation", "id"], // Since version 2.
};
const ROOM_FOR_TEXT = 1 << 20;

const tabs = new BroadcastChannel("ferrule");
const opened = new Map();
const waiting = new Set();
let writes = Promise.resolve();
let listener = () => {};
let refusal = null; // Why a picture did not fit. No other is tried until something is deleted.

const database = new Promise((resolve, reject) => {
  const request = indexedDB.open("ferrule", VERSION);
  request.onupgradeneeded = () => {
    for (const [name, keyPath] of Object.entries(STORES)) {
      const had = request.result.objectStoreNames.contains(name);
      if (!had) request.result.createObjectStore(name, { keyPath });
    }
  };
  request.onerror = () => reject(request.error);
  request.onsuccess = () => {
    request.result.onversionchange = () => request.result.close();
    resolve(request.result);
  };
});

/** The listener gets the id of a conversation that changed, and whether another tab changed it. */
export function watch(changed) {
  listener = changed;
  tabs.onmessage = ({ data }) => changed(data, true);
}

/** The headers, newest first. */
export async function list() {
  const [records] = await read((headers) => [headers.getAll()]);
  const all = new Map(readable(records, isHeader).map((header) => [header.id, header]));
  for (const { header } of waiting) all.set(header.id, header);
  return [...all.values()].sort((a, b) => b.updated - a.updated);
}

/** Gives the same object each time, brought up to date. */
export async function load(id) {
  const [header, records, blobs] = await read((headers, messages, pictures) => [
    headers.get(id),
    messages.getAll(rangeOf(id)),
    pictures.getAll(rangeOf(id)),
  ]);
  if (!opened.has(id)) opened.set(id, new Conversation(id));
  const conversation = opened.get(id);
  const [sound] = readable(header && [header], isHeader);
  conversation.merge(sound, readable(records, isMessage), readable(blobs, isPicture));
  return conversation;
}

/** Other tabs are not told of a `draft`, which is a message still being written. */
export function save(conversation, { draft = false } = {}) {
  if (!conversation.messages.size) return;
  opened.set(conversation.header.id, conversation);
  waiting.add(conversation);
  writes = writes.then(async () => {
    await flush();
    if (!draft) tell(conversation.header.id);
  });
}

export function remove(id) {
  const conversation = opened.get(id);
  conversation?.turn?.stop();
  conversation?.messages.clear(); // So that the turn, as it ends, has nothing to save.
  waiting.delete(conversation);
  opened.delete(id);
  writes = writes.then(async () => {
    await transact("readwrite", (headers, messages, pictures) => {
      headers.delete(id);
      messages.delete(rangeOf(id));
      pictures.delete(rangeOf(id));
    }).catch((error) => notify("remove", `The conversation was not deleted: ${cause(error)}`));
    refusal = null;
    await flush();
    tell(id);
  });
}

function tell(id) {
  tabs.postMessage(id);
  listener(id, false);
}

async function flush() {
  for (const [kind, step] of Object.entries({ messages: write, pictures: writePictures })) {
    let failure;
    for (const conversation of [...waiting]) await step(conversation).catch((e) => (failure = e));
    if (!failure) continue;
    const advice = `New ${kind} are only in this tab, so export what you need`;
    return notify("write", `${advice}: ${cause(failure)}`);
  }
  dismiss("write");
}

function settle(conversation) {
  const { unsaved, unsavedPictures } = conversation;
  const count = unsaved.messages.size + Object.keys(unsaved.header).length + unsavedPictures.size;
  if (!count) waiting.delete(conversation);
}

async function write(conversation) {
  const { header, unsaved } = conversation;
  if (!unsaved.messages.size && !Object.keys(unsaved.header).length) return settle(conversation);
  conversation.unsaved = { header: {}, messages: new Set() };
  try {
    await transact("readwrite", (headers, messages) => {
      headers.get(header.id).onsuccess = ({ target: { result } }) => {
        // With no header, it is new, or another tab has deleted what this one is adding to.
        const stored = isHeader(result);
        headers.put(stored ? { ...result, ...unsaved.header } : header);
        for (const each of (stored ? unsaved : conversation).messages.values()) messages.put(each);
        if (!stored) conversation.unsavedPictures = new Set(conversation.pictures.keys());
      };
    });
  } catch (error) {
    conversation.unsaved.header = { ...unsaved.header, ...conversation.unsaved.header };
    for (const message of unsaved.messages) conversation.unsaved.messages.add(message);
    throw error;
  }
  settle(conversation);
}

/** Browsers do not tell how much room is left, so a larger filler goes first, to find out. */
async function writePictures(conversation) {
  const { header, unsavedPictures } = conversation;
  for (const id of unsavedPictures) {
    if (refusal) throw refusal;
    const blob = conversation.pictures.get(id);
    const filler = new Blob([blob, new ArrayBuffer(ROOM_FOR_TEXT)]);
    try {
      await transact("readwrite", (_, __, pictures) => {
        pictures.put({ conversation: "", id: "", blob: filler });
      });
    } catch (error) {
      throw (refusal = error);
    } finally {
      // Chromium may go on counting one that it refused, until the next write.
      await transact("readwrite", (_, __, pictures) => pictures.delete(rangeOf("")));
    }
    await transact("readwrite", (headers, _, pictures) => {
      headers.get(header.id).onsuccess = ({ target: { result } }) => {
        // Without a header, another tab has deleted the conversation.
        if (result) pictures.put({ conversation: header.id, id, blob });
      };
    });
    unsavedPictures.delete(id);
  }
  settle(conversation);
}

async function read(ask) {
  try {
    return (await transact("readonly", ask)).map((request) => request.result);
  } catch (error) {
    notify("read", `Stored conversations cannot be read: ${cause(error)}`);
    return [];
  }
}

async function transact(mode, work) {
  const names = Object.keys(STORES);
  const transaction = (await database).transaction(names, mode);
  const result = work(...names.map((name) => transaction.objectStore(name)));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function cause(error) {
  const known = {
    QuotaExceededError: "the browser's storage is full. Delete a conversation to make room.",
    VersionError: "a newer version of Ferrule wrote the storage, and it is left as it is.",
    InvalidStateError: "the storage was cleared or upgraded after this tab opened.",
  };
  return known[error?.name] ?? "the browser refuses this page its storage.";
}

function readable(records = [], isSound) {
  const sound = records.filter(isSound);
  if (sound.length < records.length) {
    notify("damage", "Some stored records are damaged. They are not shown, and not changed.");
  }
  return sound;
}

const rangeOf = (id) => IDBKeyRange.bound([id], [id, []]); // An array sorts after any other key.
const areText = (...values) => values.every((value) => typeof value === "string");
const isHeader = (record) => areText(record?.id, record?.title) && Number.isFinite(record.updated);
const isPicture = ({ blob }) => blob instanceof Blob;
const isMessage = ({ id, role, content, reasoning, created, calls, pictures = [] }) =>
  areText(id, content, reasoning) &&
  ["user", "assistant"].includes(role) &&
  Number.isFinite(created) &&
  Array.isArray(pictures) &&
  pictures.every((picture) => areText(picture?.id, picture?.name)) &&
  Array.isArray(calls) &&
  calls.every((call) => areText(call?.id, call?.name, call?.arguments));

addEventListener("beforeunload", (event) => {
  if (waiting.size || [...opened.values()].some(({ turn }) => turn)) event.preventDefault();
});

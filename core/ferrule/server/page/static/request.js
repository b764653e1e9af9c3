// Turns a branch and the settings into the body of a chat completion.

import { sees } from "./models.js";
import { dismiss, notify } from "./notices.js";
import { dataUrl } from "./pictures.js";
import * as settings from "./settings.js";

// What fits the server's limits on a request's pixels and, in base64, on its body.
const MOST_PICTURES = 32;
const MOST_BYTES = 20 << 20;

export const thinks = ({ header }) => header.thinking ?? settings.get("enableThinking");
export const usesTools = ({ header }) => header.tools ?? true;

/** JSON leaves out what is undefined, so the server decides whatever is not set. */
export async function requestBody(conversation, last, model, tools) {
  const system = settings.get("systemMessage");
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  const path = conversation.pathTo(last);
  const urls = await urlsOf(path.flatMap((message) => conversation.picturesOf(message)), model);
  for (const message of path) {
    if (message.role === "assistant") messages.push(...answered(message));
    // After an answer that failed, two questions meet, and some templates refuse that.
    else if (messages.at(-1)?.role === "user") messages.push(asked(message, urls, messages.pop()));
    else messages.push(asked(message, urls));
  }
  return {
    model: model || undefined,
    messages,
    tools: tools.size ? [...tools.values()].map((tool) => tool.definition) : undefined,
    chat_template_kwargs: { enable_thinking: thinks(conversation) },
    ...Object.fromEntries(Object.keys(settings.SAMPLING).map((name) => [name, settings.get(name)])),
  };
}

/** Null unless they are a whole JSON object: a stream may end in the middle of a call. */
export function argumentsOf(call) {
  try {
    const parsed = JSON.parse(call.arguments || "{}");
    return typeof parsed === "object" && !Array.isArray(parsed) ? parsed : null;
  } catch {
    return null;
  }
}

/** By id, of those that can be sent. The user is told of any others. */
async function urlsOf(pictures, model) {
  const urls = new Map();
  let bytes = 0;
  const fits = ({ blob }) => (bytes += blob?.size ?? 0) <= MOST_BYTES;
  const latest = pictures.slice(-MOST_PICTURES).reverse().filter(fits);
  for (const { id, blob } of latest) if (blob && sees(model)) urls.set(id, await dataUrl(blob));
  const lost = pictures.findLast(({ id }) => !urls.get(id));
  if (!lost) dismiss("unseen");
  else if (!sees(model)) {
    notify("unseen", `${model || "The model"} cannot see, so it does not get the pictures.`);
  } else if (latest.includes(lost)) {
    notify("unseen", `${lost.name} is not stored, so it is not sent.`);
  } else notify("unseen", `There is room for only the last ${latest.length} pictures.`);
  return urls;
}

/** Pictures come before the words about them, as models are trained. */
function asked({ content, pictures = [] }, urls, earlier) {
  const text = (words) => ({ type: "text", text: words });
  const parts = pictures.map(({ id }) => {
    const url = urls.get(id);
    return url ? { type: "image_url", image_url: { url } } : text("[image left out]\n");
  });
  const before = Array.isArray(earlier?.content) ? earlier.content : [text(earlier?.content)];
  const all = [...(earlier ? [...before, text("\n\n")] : []), ...parts, text(content)];
  const plain = all.every(({ type }) => type === "text");
  const kept = all.filter((part) => part.text !== "");
  return { role: "user", content: plain ? kept.map((part) => part.text).join("") : kept };
}

function answered({ content, reasoning, calls: all }) {
  const calls = all.filter((call) => call.name && argumentsOf(call));
  if (!content && !calls.length) return [];
  const made = calls.map(({ id, name, arguments: text }) => ({
    id,
    type: "function",
    function: { name, arguments: text || "{}" },
  }));
  const results = calls.map(({ id, result }) => ({
    role: "tool",
    tool_call_id: id,
    content: result ?? "The tool gave no result: the user stopped the answer.",
  }));
  const message = {
    role: "assistant",
    content,
    reasoning_content: reasoning || undefined,
    tool_calls: calls.length ? made : undefined,
  };
  return [message, ...results];
}

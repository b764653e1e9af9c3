// Turns a branch and the settings into the body of a chat completion.

import * as settings from "./settings.js";

export const thinks = ({ header }) => header.thinking ?? settings.get("enableThinking");
export const usesTools = ({ header }) => header.tools ?? true;

/** JSON leaves out what is undefined, so the server decides whatever is not set. */
export function requestBody(conversation, last, model, tools) {
  const system = settings.get("systemMessage");
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const message of conversation.pathTo(last)) {
    if (message.role === "assistant") messages.push(...answered(message));
    // After an answer that failed, two questions meet, and some templates refuse that.
    else if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${message.content}`;
    else messages.push({ role: "user", content: message.content });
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

function answered({ content, reasoning, calls: all }) {
  const calls = all.filter((call) => call.name && argumentsOf(call));
  if (!content && !calls.length) return [];
  const asked = calls.map(({ id, name, arguments: text }) => ({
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
    tool_calls: calls.length ? asked : undefined,
  };
  return [message, ...results];
}

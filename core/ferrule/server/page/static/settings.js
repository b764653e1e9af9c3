// The user's choices, over the server's defaults, over the page's own.
//
// Each has a key of its own in localStorage, so two tabs do not undo each other's changes, and a
// key that this version does not know is never touched.

import { notify } from "./notices.js";

const PREFIX = "ferrule.v1.";

/** By the request's field: label, least, most, step. */
export const SAMPLING = {
  temperature: ["Temperature", 0, 1000, "any"],
  top_k: ["Top k", 0, Number.MAX_SAFE_INTEGER, 1],
  top_p: ["Top p", 0, 1, "any"],
  min_p: ["Min p", 0, 1, "any"],
  repeat_penalty: ["Repeat penalty", 0.001, 1000, "any"],
  repeat_last_n: ["Repeat window", -1, Number.MAX_SAFE_INTEGER, 1],
  presence_penalty: ["Presence penalty", -1000, 1000, "any"],
  frequency_penalty: ["Frequency penalty", -1000, 1000, "any"],
  max_tokens: ["Max tokens", -1, Number.MAX_SAFE_INTEGER, 1],
  reasoning_budget_tokens: ["Reasoning budget", -1, Number.MAX_SAFE_INTEGER, 1],
  seed: ["Seed", -1, Number.MAX_SAFE_INTEGER, 1],
};

const OWN = {
  theme: "system",
  systemMessage: "",
  enableThinking: true,
  showThoughtInProgress: false,
  showMessageStats: true,
  renderUserContentAsMarkdown: false,
  mcpServers: [],
  mcpOffered: [],
  model: "",
  apiKey: "",
};

const defaults = { ...OWN };
const unsaved = new Map();
const listeners = [];

export const defaultOf = (name) => defaults[name];

export function get(name) {
  const value = unsaved.has(name) ? unsaved.get(name) : stored(name);
  const fits =
    name in SAMPLING ? Number.isFinite(value) : value?.constructor === OWN[name].constructor;
  return fits ? value : defaults[name];
}

/** `undefined` goes back to the default. */
export function set(name, value) {
  try {
    if (value === undefined) localStorage.removeItem(PREFIX + name);
    else localStorage.setItem(PREFIX + name, JSON.stringify(value));
    unsaved.delete(name);
  } catch {
    unsaved.set(name, value);
    notify("settings", "The browser cannot store settings, so they end with this tab.");
  }
  changed();
}

export function setDefaults(given) {
  Object.assign(defaults, given);
  changed();
}

/** The listener hears of other tabs' changes too. */
export function watch(listener) {
  listeners.push(listener);
}

function stored(name) {
  try {
    const value = JSON.parse(localStorage.getItem(PREFIX + name));
    const quoted = typeof OWN[name] === "boolean" && ["true", "false"].includes(value);
    return quoted ? value === "true" : value;
  } catch {
    return undefined;
  }
}

function changed() {
  for (const listener of listeners) listener();
}

addEventListener("storage", changed);

// Requests to the server that the page came from.

import { byId } from "./dom.js";
import * as settings from "./settings.js";
import { events } from "./sse.js";

const SILENCE_SECONDS = 15;

let asking = null; // Requests that are refused together share one question.

/** Gives the JSON of the answer. With a body, it is a POST. */
export async function call(path, body, signal) {
  return (await request(path, body, signal)).json();
}

/** Yields the chunks of a chat completion. */
export async function* chat(body, signal) {
  const silence = new AbortController();
  const either = AbortSignal.any([signal, silence.signal]);
  const streamed = { ...body, stream: true, sse_ping_interval: 1 };
  const response = await request("v1/chat/completions", streamed, either);
  // The watch starts with the first byte, since a router says nothing while it loads a model.
  // It counts ticks, so that time in which the page is frozen, as by `confirm`, is not silence.
  let timer;
  const heard = () => {
    let seconds = 0;
    clearInterval(timer);
    timer = setInterval(() => ++seconds >= SILENCE_SECONDS && silence.abort(), 1000);
  };
  let chunk;
  try {
    for await (const data of events(response, heard)) {
      if (data === "[DONE]") return;
      chunk = JSON.parse(data);
      if (chunk.error) break;
      yield chunk;
    }
  } catch (error) {
    if (silence.signal.aborted) throw new Error(`The server was silent for ${SILENCE_SECONDS} s.`);
    if (error instanceof SyntaxError) throw new Error("The server sent an event that is not JSON.");
  } finally {
    clearInterval(timer);
  }
  throw new Error(reason(chunk) ?? "The connection broke before the answer was finished.");
}

/** What an error's body says, if it is one. */
export function reason(body) {
  return body?.error ? String(body.error.message ?? body.error) : undefined;
}

async function request(path, body, signal) {
  // JSON can spell half of a surrogate pair, but no server can read it.
  const whole = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
  const options = body ? { method: "POST", body: JSON.stringify(body, whole) } : {};
  for (;;) {
    const key = settings.get("apiKey");
    const headers = { "Content-Type": "application/json" };
    const bytes = String.fromCharCode(...new TextEncoder().encode(key));
    if (key) headers.Authorization = `Bearer ${bytes}`;
    const response = await fetch(path, { ...options, headers, signal }).catch(() => {
      throw new Error("The server cannot be reached. Check that it is running.");
    });
    if (response.ok) return response;
    const { status } = response;
    if (status === 401 && (key !== settings.get("apiKey") || (await (asking ??= askForKey(key))))) {
      continue;
    }
    const said = reason(await response.json().catch(() => null));
    throw Object.assign(new Error(said ?? `The server gave status ${status}.`), { status });
  }
}

async function askForKey(refused) {
  const dialog = byId("key-dialog");
  byId("key-error").textContent = refused ? "The server refused that key." : "";
  dialog.returnValue = byId("key").value = "";
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  asking = null;
  if (dialog.returnValue) settings.set("apiKey", byId("key").value.trim());
  return Boolean(dialog.returnValue);
}

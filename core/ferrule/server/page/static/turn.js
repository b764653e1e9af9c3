// One reply: streams an answer, runs the tools that the user allows, and asks again.

import * as api from "./api.js";
import { newId } from "./conversation.js";
import { announce } from "./notices.js";
import { argumentsOf, requestBody, usesTools } from "./request.js";
import * as store from "./store.js";
import { gatherTools } from "./tools.js";

const SAVE_EVERY_MS = 2000;

export class Turn {
  /** The answer being written. */
  message;
  /** While a call awaits the user: `{call, source, decide(allowed)}`. */
  question = null;
  #conversation;
  #abort = new AbortController();

  constructor(conversation) {
    this.#conversation = conversation;
  }

  stop() {
    this.#abort.abort();
    this.question?.decide(false);
  }

  async run(parent, model) {
    const conversation = this.#conversation;
    const { signal } = this.#abort;
    conversation.turn = this;
    try {
      this.#begin(parent, model);
      const tools = usesTools(conversation) ? await gatherTools(signal) : new Map();
      for (;;) {
        await this.#stream(await requestBody(conversation, parent, model, tools), signal);
        if (!(await this.#runCalls(tools, signal))) break;
        parent = this.message;
        this.#begin(parent, model);
      }
      announce(`Answer: ${this.message.content}`);
    } catch (error) {
      if (signal.aborted) this.message.finish = "stopped";
      else this.message.error = error.message;
      announce(this.message.error ?? "Stopped.");
    }
    conversation.turn = null;
    this.#keep();
    conversation.onchange();
  }

  #begin(parent, model) {
    this.message = this.#conversation.add(parent, { role: "assistant", model });
    this.#keep();
    this.#conversation.onchange();
  }

  #keep(options) {
    this.#conversation.unsaved.messages.add(this.message);
    store.save(this.#conversation, options);
  }

  async #stream(body, signal) {
    const { message } = this;
    const calls = new Map();
    let [pieces, began, saved] = [0, 0, performance.now()];
    for await (const chunk of api.chat(body, signal)) {
      const now = performance.now();
      const { delta, finish_reason: finish } = chunk.choices?.[0] ?? {};
      message.content += delta?.content ?? "";
      message.reasoning += delta?.reasoning_content ?? "";
      for (const { index, id, function: part } of delta?.tool_calls ?? []) {
        if (!calls.has(index)) {
          calls.set(index, { id: id || newId(), name: "", arguments: "" });
          message.calls.push(calls.get(index));
        }
        calls.get(index).name += part?.name ?? "";
        calls.get(index).arguments += part?.arguments ?? "";
      }
      if (finish) message.finish = finish;
      if (chunk.timings) {
        const { predicted_n: tokens, predicted_per_second: speed } = chunk.timings;
        message.stats = { tokens, speed };
      } else if (delta?.content || delta?.reasoning_content || delta?.tool_calls) {
        // Until the server's own count comes, a chunk stands for a token.
        if (!pieces++) began = now;
        const speed = (1000 * (pieces - 1)) / (now - began);
        if (now - began > 250) message.stats = { tokens: pieces, speed, estimated: true };
      }
      this.#conversation.onchange(message);
      if (now - saved > SAVE_EVERY_MS) {
        saved = now;
        this.#keep({ draft: true });
      }
    }
  }

  /** Whether to ask the model again. It takes a decision of the user's, so it cannot loop alone. */
  async #runCalls(tools, signal) {
    let decided = false;
    for (const call of this.message.calls) {
      const [tool, params] = [tools.get(call.name), argumentsOf(call)];
      if (tool && params) {
        Object.assign(call, await this.#runIfAllowed(call, tool, params, signal));
        decided = true;
      } else {
        const result = tool ? "The arguments are not a JSON object." : "There is no such tool.";
        Object.assign(call, { state: "failed", result });
      }
      this.#keep();
    }
    return decided;
  }

  async #runIfAllowed(call, tool, params, signal) {
    signal.throwIfAborted();
    const allowed = await new Promise((decide) => {
      this.question = { call, source: tool.source, decide };
      this.#conversation.onchange();
      this.#keep();
      announce(`The model asks to run ${call.name}. Allow or deny it.`);
    });
    this.question = null;
    signal.throwIfAborted();
    if (!allowed) return { state: "denied", result: "The user did not allow this tool to run." };
    call.state = "started";
    this.#conversation.onchange();
    this.#keep();
    try {
      return { state: "done", result: await tool.run(params, signal) };
    } catch (error) {
      signal.throwIfAborted();
      return { state: "failed", result: `Error: ${error.message}` };
    }
  }
}

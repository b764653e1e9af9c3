// A tool call on the screen, with the question that comes before it runs.

import { button, element, focusPrompt } from "./dom.js";
import { argumentsOf } from "./request.js";

const STATES = { done: "Done", denied: "Denied", failed: "Failed" };

export class CallView {
  #call;
  #name = element("strong");
  #state = element("span", { className: "hint" });
  #arguments = element("pre", { tabIndex: 0 });
  #outcome = element("div");
  #shown = null; // The question or the result that `#outcome` holds.

  constructor(call, parent) {
    this.#call = call;
    const title = element("div", { className: "row" }, this.#name, this.#state);
    const properties = { className: "call", role: "group", ariaLabel: "Tool call" };
    parent.append(element("div", properties, title, this.#arguments, this.#outcome));
  }

  /** `turn` is null unless its message is being written. */
  paint(turn) {
    const call = this.#call;
    const question = turn?.question?.call === call ? turn.question : null;
    const [live, left] = call.state === "started" ? ["Running…", "Interrupted"] : ["", "Not run"];
    this.#name.textContent = call.name;
    this.#state.textContent = STATES[call.state] ?? (turn ? live : left);
    // What is approved is what will be sent, with escapes and repeated keys resolved.
    const params = (question || call.state) && argumentsOf(call);
    const text = params ? JSON.stringify(params, null, 2) : call.arguments;
    if (this.#arguments.textContent !== text) this.#arguments.textContent = text;
    const shown = question ?? call.result;
    if (shown === this.#shown) return;
    this.#shown = shown;
    this.#outcome.replaceChildren(question ? approval(question) : result(call));
  }
}

/** It does not take the focus, or a key meant for the message box could allow the call. */
function approval({ source, decide }) {
  const answer = (allowed) => (event) => {
    if (event.detail > 1) return; // The second half of a double click may land on the next call.
    decide(allowed);
    focusPrompt();
  };
  const choices = [button("Deny", answer(false)), button("Allow", answer(true), "primary")];
  return element("div", { className: "row" }, element("span", {}, `Run it ${source}?`), ...choices);
}

function result(call) {
  if (call.result === undefined) return "";
  const text = element("pre", { tabIndex: 0 }, call.result);
  const open = call.state === "failed";
  return element("details", { open }, element("summary", {}, "Result"), text);
}

// One message on the screen. `paint` brings it up to date, and reads no other message.

import { CallView } from "./call.js";
import { copyButton } from "./copy.js";
import { bindKeys, button, element, iconButton } from "./dom.js";
import { Markdown } from "./markdown.js";
import { thumbnails } from "./pictures.js";
import * as settings from "./settings.js";

const ENDINGS = {
  length: "Cut off: it reached the token limit or filled the context.",
  stopped: "Stopped.",
};

export class MessageView {
  #conversation;
  #message;
  #actions;
  #content = new Markdown();
  #reasoning = new Markdown();
  #summary = element("summary");
  #fold = element("details", { className: "reasoning" }, this.#summary, this.#reasoning.node);
  #thinking = false;
  #calls = [];
  #callList = element("div");
  #note = element("p");
  #branches = element("span", { className: "branches" });
  #stats = element("span", { className: "stats" });

  /** `actions` has edit(message, text, pictures), regenerate(message) and choose(message). */
  constructor(conversation, message, actions) {
    [this.#conversation, this.#message, this.#actions] = [conversation, message, actions];
    const mine = message.role === "user";
    const change = mine
      ? iconButton("edit", "Edit", () => this.#edit(change))
      : iconButton("redo", "Regenerate", () => actions.regenerate(message));
    change.classList.add("branching");
    const copy = copyButton("Copy", () => message.content);
    const footer = element("footer", {}, this.#branches, copy, change, this.#stats);
    const answer = [this.#fold, this.#content.node, this.#callList, this.#note];
    const properties = { className: message.role, ariaLabel: mine ? "You" : "Model" };
    const parts = mine ? question(message, conversation.picturesOf(message)) : answer;
    this.node = element("article", properties, ...parts, footer);
    this.#fold.ontoggle = () => this.paint();
  }

  /** For when the tree has changed. */
  refresh() {
    const siblings = this.#conversation.siblingsOf(this.#message);
    const at = siblings.indexOf(this.#message);
    const place = siblings.length > 1 ? `${at + 1} / ${siblings.length}` : "";
    if (place !== this.#branches.textContent) {
      const step = (side, label, to) => {
        const control = iconButton(side, label, () => {
          if (siblings[to]) this.#actions.choose(siblings[to], label);
        });
        // Not `disabled`, which would drop the focus on reaching an end.
        return Object.assign(control, { ariaDisabled: !siblings[to] });
      };
      const back = step("left", "Previous branch", at - 1);
      const on = step("right", "Next branch", at + 1);
      this.#branches.replaceChildren(...(place ? [back, place, on] : []));
    }
    for (const control of this.node.querySelectorAll(".branching, .branches button")) {
      control.disabled = Boolean(this.#conversation.turn);
    }
    this.paint();
  }

  paint() {
    const message = this.#message;
    if (message.role === "user") return;
    const turn = this.#conversation.turn?.message === message ? this.#conversation.turn : null;
    this.node.ariaBusy = Boolean(turn && !turn.question);
    this.#paintReasoning(turn);
    this.#content.show(message.content);
    message.calls.forEach((call, index) => {
      this.#calls[index] ??= new CallView(call, this.#callList);
      this.#calls[index].paint(turn);
    });
    const empty = !(message.content || message.reasoning || message.calls.length);
    const ending = message.finish ? ENDINGS[message.finish] : "Not finished.";
    const blank = !empty ? "" : turn ? "Waiting for the model…" : "The answer is empty.";
    this.#note.textContent = message.error ?? (turn ? blank : (ending ?? blank));
    this.#note.className = message.error ? "error" : "hint";
    this.#stats.textContent = statsOf(message);
  }

  #paintReasoning(turn) {
    const { reasoning, content, calls } = this.#message;
    const thinking = Boolean(turn && reasoning && !content && !calls.length);
    if (thinking !== this.#thinking && settings.get("showThoughtInProgress")) {
      this.#fold.open = thinking;
    }
    this.#thinking = thinking;
    this.#fold.hidden = !reasoning;
    this.#summary.textContent = thinking ? "Thinking…" : "Reasoning";
    if (this.#fold.open) this.#reasoning.show(reasoning);
  }

  #edit(opener) {
    const value = this.#message.content;
    const field = element("textarea", { value, ariaLabel: "Edited message" });
    const close = () => {
      form.remove();
      opener.focus();
    };
    const send = element("button", { className: "primary branching" }, "Save and send");
    const choices = element("div", { className: "row" }, button("Cancel", close), send);
    let kept = this.#conversation.picturesOf(this.#message);
    const remove = (picture) => {
      kept = kept.filter((each) => each !== picture);
      form.firstChild.replaceWith(thumbnails(kept, remove));
      field.focus();
    };
    const form = element("form", {}, thumbnails(kept, remove), field, choices);
    bindKeys(field, close);
    form.onsubmit = (event) => {
      event.preventDefault();
      if (field.value.trim() || kept.length) this.#actions.edit(this.#message, field.value, kept);
    };
    this.node.append(form);
    field.focus();
  }
}

function question({ content }, pictures) {
  const rendered = settings.get("renderUserContentAsMarkdown") && new Markdown().show(content);
  const bubble = element("div", { className: "bubble" }, content && (rendered || content));
  return [pictures.length && thumbnails(pictures), bubble];
}

function statsOf({ model, stats }) {
  if (!Number.isFinite(stats?.speed)) return model ?? "";
  const about = stats.estimated ? "≈" : "";
  const tokens = `${about}${stats.tokens} token${stats.tokens === 1 ? "" : "s"}`;
  return [model, tokens, `${about}${stats.speed.toFixed(1)} tokens/s`].filter(Boolean).join(" · ");
}

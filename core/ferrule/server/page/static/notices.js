// Tells the user what happened outside any one message.

import { byId, element, iconButton } from "./dom.js";

const shown = new Map();

/** A later notice on the same topic replaces this one. */
export function notify(topic, text) {
  if (shown.get(topic)?.textContent === text) return;
  dismiss(topic);
  const close = iconButton("close", "Dismiss", () => dismiss(topic));
  shown.set(topic, element("div", { role: "alert" }, element("span", {}, text), close));
  byId("notices").append(shown.get(topic));
}

export function dismiss(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}

/** For screen readers alone. */
export function announce(text) {
  byId("announcer").replaceChildren(element("p", {}, text));
}

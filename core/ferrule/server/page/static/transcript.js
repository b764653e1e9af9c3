// The branch on show. A token repaints its own message; only a change to the tree looks at others.

import { byId } from "./dom.js";
import { MessageView } from "./message.js";

const FRAME_MS = 16;

export class Transcript {
  #actions;
  #views = new Map();
  #due = null;
  #pause = FRAME_MS;
  #follows = true;
  #top = 0;

  constructor(actions) {
    this.#actions = actions;
    const scroller = byId("scroller");
    scroller.onscroll = () => {
      const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
      if (atEnd || scroller.scrollTop < this.#top) this.#follows = atEnd;
      this.#top = scroller.scrollTop;
    };
    // Unfolding something is a wish to read it, not to be taken to the end.
    scroller.onclick = ({ target }) => {
      if (target.closest("summary") && scroller.scrollTop > 0) this.#follows = false;
    };
    const observer = new ResizeObserver(() => this.#follows && this.follow());
    observer.observe(byId("transcript"));
    observer.observe(scroller);
  }

  /** Scrolls to the end, and stays there until the user scrolls up. */
  follow() {
    this.#follows = true;
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
    this.#top = byId("scroller").scrollTop; // Or text that shrank would pass for a scroll up.
  }

  show(conversation) {
    const path = new Set(conversation.path());
    for (const [message, view] of this.#views) {
      if (path.has(message)) continue;
      view.node.remove();
      this.#views.delete(message);
    }
    let previous;
    for (const message of path) {
      if (!this.#views.has(message)) {
        const view = new MessageView(conversation, message, this.#actions);
        this.#views.set(message, view);
        if (previous) previous.node.after(view.node);
        else byId("transcript").prepend(view.node);
      }
      previous = this.#views.get(message);
      previous.refresh();
    }
  }

  clear() {
    this.#views.clear();
    byId("transcript").replaceChildren();
  }

  /** However long an open block grows, building it takes at most a fifth of the time. */
  repaint(message) {
    if (!this.#due) {
      setTimeout(() => {
        const [view, began] = [this.#views.get(this.#due), performance.now()];
        this.#due = null;
        view?.paint();
        this.#pause = Math.max(FRAME_MS, 4 * (performance.now() - began));
      }, this.#pause);
    }
    this.#due = message;
  }

  focus(message, label) {
    this.#follows = false;
    this.#views.get(message).node.querySelector(`footer [aria-label="${label}"]`).focus();
  }
}

// Shows Markdown as it arrives. Only the blocks that more text could change are read again.

import { blocks } from "./blocks.js";
import { element } from "./dom.js";

export class Markdown {
  node = element("div", { className: "markdown" });
  #length = 0;
  #tail = ""; // The text of the open blocks.
  #open = [];

  /** `text` must begin with the text that was last shown. */
  show(text) {
    if (text.length === this.#length) return this.node;
    const lines = (this.#tail + text.slice(this.#length)).split(/\r?\n/);
    this.#length = text.length;
    const found = [...blocks(lines)];
    const nodes = found.map(({ node }, index) => place(this.node, this.#open[index], node));
    for (const stale of this.#open.slice(found.length)) stale.remove();
    // Two whole lines decide where a block starts (a table takes both), and so close those above.
    const firstOpen = Math.max(0, found.findLastIndex(({ start }) => start + 2 < lines.length));
    this.#open = nodes.slice(firstOpen);
    this.#tail = lines.slice(found[firstOpen]?.start).join("\n");
    return this.node;
  }
}

/** Changes `old` to look like `fresh`, so that selection, focus and scrolling within it last. */
function place(parent, old, fresh) {
  if (!old) return parent.appendChild(fresh);
  if (old instanceof Text && fresh instanceof Text && fresh.data.startsWith(old.data)) {
    if (fresh.length > old.length) old.appendData(fresh.data.slice(old.length));
    return old;
  }
  if (!old.cloneNode().isEqualNode(fresh.cloneNode())) {
    old.replaceWith(fresh);
    return fresh;
  }
  const [had, has] = [[...old.childNodes], [...fresh.childNodes]];
  has.forEach((child, index) => place(old, had[index], child));
  for (const stale of had.slice(has.length)) stale.remove();
  return old;
}

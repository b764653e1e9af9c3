// Markdown within a block: code, emphasis and links.
//
// One pass, with a bounded stack of the marks that are open. A part moves once for each mark
// around it that never closes, so the time is linear in the text.

import { element } from "./dom.js";

const MAX_OPEN = 16;
const TOKEN = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<br ?\/?>|<?https?:\/\/[^\s<>[\]`*"]+>?/g;
const TARGET = /\(([^\s()]*(?:\([^\s()]*\)[^\s()]*)*)(?: "[^"]*")?\)/y;
const WORD = /[\p{L}\p{N}]/u;

/** Appends the text's nodes to `parent`, and gives `parent`. */
export function inline(parent, text) {
  return fill(parent, new Scanner(text).parts());
}

class Scanner {
  #text;
  #at = 0;
  #open = [{ mark: "", parts: [] }];
  #lastTicks = new Map(); // By length, where the last such run of backticks starts.

  constructor(text) {
    this.#text = text;
    for (const run of text.matchAll(/`+/g)) this.#lastTicks.set(run[0].length, run.index);
  }

  parts() {
    for (let found; (found = this.#next(TOKEN)); ) {
      const [token] = found;
      this.#put(this.#text.slice(this.#at, found.index));
      this.#at = found.index + token.length;
      if (token[0] === "\\") this.#put(token[1]);
      else if (token[0] === "`") this.#code(token);
      else if ("*_~".includes(token[0])) this.#emphasis(token);
      else if (token.endsWith("[")) this.#begin(token);
      else if (token === "]") this.#endLink();
      else if (token.startsWith("<br")) this.#put(element("br"));
      else this.#address(token);
    }
    this.#put(this.#text.slice(this.#at));
    return this.#unwind(0).parts;
  }

  #next(pattern) {
    pattern.lastIndex = this.#at;
    return pattern.exec(this.#text);
  }

  #put(part) {
    this.#open.at(-1).parts.push(part);
  }

  #begin(mark) {
    if (this.#open.length > MAX_OPEN) this.#put(mark);
    else this.#open.push({ mark, parts: [] });
  }

  /** The marks above `level` were only text. */
  #unwind(level) {
    const frame = this.#open[level];
    for (const { mark, parts } of this.#open.splice(level + 1)) {
      frame.parts.push(mark);
      for (const part of parts) frame.parts.push(part);
    }
    return frame;
  }

  #code(ticks) {
    if (!(this.#lastTicks.get(ticks.length) >= this.#at)) return this.#put(ticks);
    const start = this.#at;
    let run;
    do {
      run = this.#next(/`+/g);
      this.#at = run.index + run[0].length;
    } while (run[0] !== ticks);
    const code = this.#text.slice(start, run.index);
    const padded = code.length > 2 && code.startsWith(" ") && code.endsWith(" ");
    this.#put(element("code", {}, padded ? code.slice(1, -1) : code));
  }

  #emphasis(run) {
    if (run[0] === "~" ? run.length !== 2 : run.length > 3) return this.#put(run);
    const before = this.#text[this.#at - run.length - 1] ?? " ";
    const after = this.#text[this.#at] ?? " ";
    const opens = after.trim() && !(run[0] === "_" && WORD.test(before));
    const closes = before.trim() && !(run[0] === "_" && WORD.test(after));
    // Between two words, * does not close ** nor the reverse.
    const fits = ({ mark }) => mark[0] === run[0] && !(opens && mark.length + run.length === 3);
    for (let level; closes && run && (level = this.#open.findLastIndex(fits)) > 0; ) {
      const frame = this.#unwind(level);
      const used = Math.min(2, run.length, frame.mark.length);
      const tag = run[0] === "~" ? "del" : used === 2 ? "strong" : "em";
      frame.parts = [fill(element(tag), frame.parts)];
      frame.mark = frame.mark.slice(used);
      if (!frame.mark) this.#unwind(level - 1);
      run = run.slice(used);
    }
    if (run && opens) this.#begin(run);
    else this.#put(run);
  }

  /** An image becomes a link too, since to load it would tell its host what the model wrote. */
  #endLink() {
    const level = this.#open.findLastIndex(({ mark }) => mark.endsWith("["));
    const target = level > 0 && this.#next(TARGET);
    if (!target) {
      if (level > 0) this.#unwind(level - 1);
      return this.#put("]");
    }
    this.#at += target[0].length;
    this.#unwind(level);
    const node = fill(link(target[1]), this.#open.pop().parts);
    for (const inner of node.querySelectorAll("a")) inner.replaceWith(inner.textContent);
    if (!node.hasChildNodes()) node.append(target[1]);
    this.#put(node);
  }

  #address(token) {
    const bracketed = token.startsWith("<") && token.endsWith(">");
    const trailing = token.includes("(") ? ">.,:;!?'_~" : ">.,:;!?'_~)";
    let end = token.length;
    while (trailing.includes(token[end - 1])) end--;
    const start = Number(token.startsWith("<"));
    const address = token.slice(start, bracketed ? -1 : end);
    if (!bracketed) {
      this.#put(token.slice(0, start));
      this.#at -= token.length - end;
    }
    this.#put(fill(link(address), [address]));
  }
}

function link(href) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return element("span");
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

function fill(parent, parts) {
  let text = "";
  for (const part of parts) {
    if (typeof part === "string") {
      text += part;
    } else {
      if (text) parent.append(text);
      parent.append(part);
      text = "";
    }
  }
  if (text) parent.append(text);
  return parent;
}

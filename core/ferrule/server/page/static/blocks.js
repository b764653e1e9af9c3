// Markdown's blocks, as DOM nodes. Each level of nesting reads its lines once, and levels are few.

import { copyButton } from "./copy.js";
import { element } from "./dom.js";
import { inline } from "./inline.js";

const MAX_DEPTH = 10;
const FENCE = /^\s*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})(?:\s|$)/;
const UNDERLINE = /^(={3,}|-{3,})\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^\s*(?:[-*+•]|(\d{1,9})[.)])(?:\s|$)/;

/** Yields each block's node, with the number of its first line. */
export function* blocks(lines, depth = 0) {
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    const [node, end] = (readerAt(lines, start, depth) ?? paragraph)(lines, start, depth);
    yield { node, start };
    start = end;
  }
}

/** A reader gives a block's node and the line after it. A paragraph is what has none. */
function readerAt(lines, at, depth) {
  const line = lines[at];
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (isRule(line)) return () => [element("hr"), at + 1];
  if (depth < MAX_DEPTH && QUOTE.test(line)) return quote;
  if (depth < MAX_DEPTH && ITEM.test(line)) return list;
  if (line.includes("|") && alignments(lines[at + 1])?.length === cells(line).length) return table;
  return null;
}

const isBlank = (line) => !line.trim();
const isRule = (line) => /^(-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
const indentOf = (line) => /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;

function dedent(line, width) {
  let at = 0;
  for (; width > 0 && (line[at] === " " || line[at] === "\t"); at++) {
    width -= line[at] === "\t" ? 4 : 1;
  }
  return line.slice(at);
}

/** The first line from `at` on that fails the test. */
function endOf(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

function nested(parent, lines, depth) {
  for (const { node } of blocks(lines, depth + 1)) parent.append(node);
  return parent;
}

function paragraph(lines, start, depth) {
  const goesOn = (line, at) =>
    !(isBlank(line) || UNDERLINE.test(line) || readerAt(lines, at, depth));
  const end = endOf(lines, start + 1, goesOn);
  const text = lines.slice(start, end).map((line) => line.trim());
  const underline = UNDERLINE.exec(lines[end] ?? "")?.[0][0];
  const tag = { "=": "h1", "-": "h2" }[underline] ?? "p";
  return [inline(element(tag), text.join("\n")), underline ? end + 1 : end];
}

function heading(lines, start) {
  const [mark, hashes] = HEADING.exec(lines[start]);
  const text = lines[start].slice(mark.length).trim().replace(/ #+$/, "");
  return [inline(element(`h${hashes.length}`), text), start + 1];
}

function code(lines, start) {
  const [mark, fence] = FENCE.exec(lines[start]);
  const indent = indentOf(mark);
  const closes = (line) => line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const end = endOf(lines, start + 1, (line) => !closes(line));
  const text = lines.slice(start + 1, end).map((line) => dedent(line, indent));
  const body = element("code", {}, text.join("\n"));
  const language = element("span", {}, lines[start].slice(mark.length).trim());
  const copy = copyButton("Copy code", () => body.textContent);
  const caption = element("figcaption", {}, language, copy);
  return [element("figure", {}, caption, element("pre", { tabIndex: 0 }, body)), end + 1];
}

function quote(lines, start, depth) {
  const end = endOf(lines, start, (line) => QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return [nested(element("blockquote"), inner, depth), end];
}

function list(lines, start, depth) {
  const number = ITEM.exec(lines[start])[1];
  const node = number ? element("ol", { start: Number(number) }) : element("ul");
  let at = start;
  for (let item; (item = ITEM.exec(lines[at] ?? "")); ) {
    if (Boolean(item[1]) !== Boolean(number) || isRule(lines[at])) break;
    // Two spaces nest, as models write it, even under a wider mark such as "1. ".
    const indent = indentOf(item[0]);
    const width = indent + item[0].trimStart().length;
    const belongs = (line, i) =>
      isBlank(line) ||
      indentOf(line) >= indent + 2 ||
      !(isBlank(lines[i - 1]) || readerAt(lines, i, depth));
    const end = endOf(lines, at + 1, belongs);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, width));
    node.append(nested(element("li"), [lines[at].slice(item[0].length), ...rest], depth));
    at = end;
  }
  return [node, at];
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function alignments(line) {
  const marks = line?.includes("|") && cells(line);
  if (!marks || !marks.every((mark) => /^:?-+:?$/.test(mark))) return null;
  return marks.map((mark) => (!mark.endsWith(":") ? "" : mark[0] === ":" ? "center" : "right"));
}

/** Short rows are not padded, or a wide head over many of them would cost their product. */
function table(lines, start) {
  const aligned = alignments(lines[start + 1]);
  const row = (line, tag) => {
    const node = element("tr");
    cells(line).forEach((cell, column) => {
      node.append(inline(element(tag, { className: aligned[column] ?? "" }), cell));
    });
    return node;
  };
  const end = endOf(lines, start + 2, (line) => line.includes("|"));
  const body = element("tbody");
  for (const line of lines.slice(start + 2, end)) body.append(row(line, "td"));
  const head = element("thead", {}, row(lines[start], "th"));
  return [element("table", { tabIndex: 0 }, head, body), end];
}

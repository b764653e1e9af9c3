// The button that copies text.

import { element, icon, iconButton } from "./dom.js";
import { announce, notify } from "./notices.js";

export function copyButton(label, text) {
  const control = iconButton("copy", label, async () => {
    try {
      await write(text());
    } catch (error) {
      return notify("copy", `Nothing was copied: ${error.message}`);
    }
    announce("Copied.");
    control.focus();
    control.replaceChildren(icon("check"));
    setTimeout(() => control.replaceChildren(icon("copy")), 1500);
  });
  return control;
}

/** Over plain HTTP, only a page from localhost has `navigator.clipboard`. */
async function write(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const field = element("textarea", { className: "unseen", value: text });
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  if (!copied) throw new Error("the browser refused.");
}

// Builds elements. A string always becomes a text node, never markup.

const ICONS = {
  check: "M5 12l5 5 9-10",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  edit: "M4 20l1-5L16 4l4 4L9 19zM14 6l4 4",
  left: "M14 6l-6 6 6 6",
  menu: "M4 7h16M4 12h16M4 17h16",
  picture: "M4 5h16v14H4zM4 16l5-5 4 4 2-2 5 5M15 9h.5",
  plus: "M12 5v14M5 12h14",
  redo: "M19 9a7.6 7.6 0 1 0 .3 5M20 4v5h-5",
  right: "M10 6l6 6-6 6",
  sliders: "M4 8h9M17 8h3M4 16h3M11 16h9M13 5v6M11 13v6",
  stop: "M6 6h12v12H6z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  up: "M12 19V5M6 11l6-6 6 6",
};

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

export function button(label, onclick, className = "") {
  return element("button", { type: "button", className, onclick }, label);
}

export function iconButton(name, label, onclick) {
  return Object.assign(button(icon(name), onclick, "icon"), { title: label, ariaLabel: label });
}

const isTouched = () => matchMedia("(pointer: coarse)").matches;

/** Not on a touch screen, where its keyboard would cover the answer. */
export function focusPrompt() {
  if (!isTouched()) byId("prompt").focus();
}

/** Enter submits the field's form, but on a touch screen, whose keyboard has no Shift+Enter. */
export function bindKeys(field, onEscape) {
  field.onkeydown = (event) => {
    // The key is an input method's. Safari ends the composition first, and tells only by the code.
    if (event.isComposing || event.keyCode === 229) return;
    if (event.key === "Escape") return onEscape();
    if (event.key !== "Enter" || event.shiftKey || isTouched()) return;
    event.preventDefault();
    field.form.requestSubmit();
  };
}

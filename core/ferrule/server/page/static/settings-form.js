// The settings dialog, but for its MCP servers. A valid change takes effect at once.

import { byId, element } from "./dom.js";
import * as settings from "./settings.js";

const form = byId("preferences");
const fields = () => form.querySelectorAll("[name]");

export function setUpSettings() {
  for (const [name, [label, min, max, step]] of Object.entries(settings.SAMPLING)) {
    const field = element("input", { type: "number", name, min, max, step });
    byId("sampling").append(element("label", {}, label, field));
  }
  form.onchange = ({ target }) => {
    if (target.reportValidity()) settings.set(target.name, valueOf(target));
  };
  byId("open-settings").onclick = () => {
    fill();
    byId("settings").showModal();
  };
  // Or the dialog would close as though a bad value had been taken.
  byId("settings").querySelector("form").onsubmit = () => form.reportValidity();
  byId("restore").onclick = () => {
    for (const { name } of fields()) settings.set(name, undefined);
    fill();
  };
  byId("forget-key").onclick = () => {
    settings.set("apiKey", undefined);
    byId("restore").focus();
  };
  settings.watch(apply);
  apply();
}

function valueOf(field) {
  if (field.type === "number") return field.value ? field.valueAsNumber : undefined;
  return field.type === "checkbox" ? field.checked : field.value;
}

function fill() {
  for (const field of fields()) {
    const value = settings.get(field.name);
    field[field.type === "checkbox" ? "checked" : "value"] = value ?? "";
    if (field.type === "number") field.placeholder = settings.defaultOf(field.name) ?? "default";
  }
}

function apply() {
  document.documentElement.dataset.theme = settings.get("theme");
  byId("transcript").classList.toggle("without-stats", !settings.get("showMessageStats"));
  byId("forget-key").hidden = !settings.get("apiKey");
}

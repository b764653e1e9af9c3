// The model picker.

import * as api from "./api.js";
import { byId } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import * as settings from "./settings.js";

const picker = byId("model");
let seeing = new Set();

export const chosenModel = () => picker.value;
export const sees = (model) => seeing.has(model);

export async function listModels() {
  let models;
  try {
    models = (await api.call("v1/models")).data;
  } catch (error) {
    return notify("models", `No models are listed. ${error.message}`);
  }
  if (models.length) dismiss("models");
  else notify("models", "The server has no models.");
  const takesPictures = ({ architecture }) => architecture?.input_modalities?.includes("image");
  seeing = new Set(models.filter(takesPictures).map(({ id }) => id));
  const named = (id) => models.find((model) => model.id === id);
  const loaded = models.find(({ status }) => status?.value === "loaded");
  const chosen = named(picker.value) ?? named(settings.get("model")) ?? loaded ?? models[0];
  const options = models.map(({ id, status }) => {
    const label = status ? `${id} (${status.value})` : id;
    return new Option(label, id, false, id === chosen.id);
  });
  picker.replaceChildren(...options);
}

picker.onchange = () => settings.set("model", picker.value);

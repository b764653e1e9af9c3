// The pictures that will go with the next message: chosen, pasted or dropped.

import { newId } from "./conversation.js";
import { byId, focusPrompt } from "./dom.js";
import { chosenModel, sees } from "./models.js";
import { announce, dismiss, notify } from "./notices.js";
import { prepared, thumbnails } from "./pictures.js";

const MOST = 16;

/** Each is `{id, name, blob}`. */
export let attached = [];
/** While files are being read: a promise of whether all of them could be. */
export let reading = null;

export function clearAttachments() {
  set([]);
  dismiss("attach");
}

/** Says why, if the chosen model cannot take pictures. */
export function mayAttach() {
  if (sees(chosenModel())) return true;
  notify("attach", `${chosenModel() || "The model"} cannot see pictures.`);
  return false;
}

export function setUpAttachments() {
  const chooser = byId("files");
  byId("attach").onclick = () => chooser.click();
  chooser.onchange = () => {
    attach([...chooser.files]);
    chooser.value = ""; // Or the same file could not be chosen again.
  };
  byId("prompt").onpaste = (event) => {
    const { files, types } = event.clipboardData;
    // Office programs put a picture of the copied text beside the text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files]);
  };
  // Whatever the model, or the browser would leave the page to show the file.
  document.ondragover = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("composer").classList.toggle("target", sees(chosenModel()));
  };
  document.ondragleave = () => byId("composer").classList.remove("target");
  document.ondrop = (event) => {
    byId("composer").classList.remove("target");
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    attach([...event.dataTransfer.files]);
  };
}

/** One file at a time, which keeps their order and bounds the memory. */
function attach(files) {
  if (!mayAttach()) return;
  dismiss("attach");
  const mine = Promise.resolve(reading ?? true).then(async (sound) => {
    const faults = new Set();
    for (const file of files) await add(file).catch((error) => faults.add(error.message));
    if (faults.size) notify("attach", [...faults].join(" "));
    if (reading === mine) reading = null;
    return sound && !faults.size;
  });
  reading = mine;
  focusPrompt();
}

async function add(file) {
  if (attached.length >= MOST) throw new Error(`A message takes at most ${MOST} pictures.`);
  const picture = { id: newId(), name: file.name, blob: await prepared(file) };
  set([...attached, picture]);
  announce(`Attached ${file.name}.`);
}

function set(pictures) {
  attached = pictures;
  const remove = (picture) => {
    set(attached.filter((each) => each !== picture));
    dismiss("attach");
    focusPrompt();
  };
  byId("attached").replaceChildren(thumbnails(attached, remove));
}

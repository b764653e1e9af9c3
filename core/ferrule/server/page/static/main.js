// Starts the page, and joins its controls to the open conversation.

import * as api from "./api.js";
import * as attachments from "./attachments.js";
import { Conversation } from "./conversation.js";
import { bindKeys, byId, element, focusPrompt, icon } from "./dom.js";
import { setUpMcpForm } from "./mcp-form.js";
import { chosenModel, listModels, sees } from "./models.js";
import { dismiss, notify } from "./notices.js";
import { dataUrl } from "./pictures.js";
import { thinks, usesTools } from "./request.js";
import { setUpSettings } from "./settings-form.js";
import * as settings from "./settings.js";
import { showSidebar } from "./sidebar.js";
import * as store from "./store.js";
import { hasTools, listServedTools } from "./tools.js";
import { Transcript } from "./transcript.js";
import { Turn } from "./turn.js";

const prompt = byId("prompt");
let conversation = new Conversation();
let connected = false;
let userMarkdown;

const transcript = new Transcript({
  edit: (message, content, pictures) => ask(conversation.parentOf(message), content, pictures),
  regenerate: (message) => reply(conversation.parentOf(message)),
  choose(message, label) {
    change({ leaf: message.id });
    transcript.focus(message, label);
  },
});

function show() {
  if (userMarkdown !== settings.get("renderUserContentAsMarkdown")) transcript.clear();
  userMarkdown = settings.get("renderUserContentAsMarkdown");
  transcript.show(conversation);
  if (!conversation.turn && document.activeElement === byId("stop")) focusPrompt();
  byId("send").hidden = Boolean(conversation.turn);
  byId("stop").hidden = !conversation.turn;
  byId("export").hidden = !conversation.messages.size;
  byId("attach").hidden = !sees(chosenModel());
  byId("thinking").checked = thinks(conversation);
  byId("tools").checked = usesTools(conversation);
  byId("tools").parentNode.hidden = !hasTools();
  document.title = [conversation.header.title, "Ferrule"].filter(Boolean).join(" · ");
}

function change(fields) {
  conversation.update(fields);
  store.save(conversation);
  show();
}

function ask(parent, content, pictures) {
  if (conversation.turn) return;
  if (!conversation.messages.size) history.replaceState(null, "", `#${conversation.header.id}`);
  reply(conversation.ask(parent, content, pictures));
}

async function send() {
  if (attachments.reading && !(await attachments.reading)) return;
  const { attached } = attachments;
  if (byId("send").disabled || conversation.turn) return;
  if (attached.length ? !attachments.mayAttach() : !prompt.value.trim()) return;
  ask(conversation.path().at(-1), prompt.value, attached);
  prompt.value = "";
  attachments.clearAttachments();
}

async function reply(parent) {
  focusPrompt();
  transcript.follow();
  await new Turn(conversation).run(parent, chosenModel());
  // Under a router, the request may have loaded one model and unloaded another.
  await (connected ? listModels() : connect());
  byId("attach").hidden = !sees(chosenModel());
}

/** Opens the conversation that the address names. One that is left goes on with its reply. */
async function open() {
  const { hash } = location;
  const found = hash.length > 1 ? await store.load(hash.slice(1)) : null;
  if (hash !== location.hash) return;
  conversation.onchange = () => {};
  conversation = found?.messages.size ? found : new Conversation();
  conversation.onchange = (message) => (message ? transcript.repaint(message) : show());
  if (!found || found === conversation) dismiss("missing");
  else notify("missing", "That conversation is not in this browser.");
  byId("sidebar").hidePopover();
  show();
  transcript.follow();
  focusPrompt();
  await showSidebar(conversation.header.id, remove);
}

function startAnew() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  open();
}

function remove(id) {
  store.remove(id);
  if (id === conversation.header.id) startAnew();
  else byId("new").focus();
}

async function download() {
  const { header, messages, pictures } = conversation;
  const data = { version: store.VERSION, conversation: header, messages: [...messages.values()] };
  for (const [id, blob] of pictures) (data.pictures ??= {})[id] = await dataUrl(blob);
  const href = URL.createObjectURL(new Blob([JSON.stringify(data, null, 2)]));
  element("a", { href, download: `ferrule-${header.id}.json` }).click();
  URL.revokeObjectURL(href);
}

async function connect() {
  try {
    settings.setDefaults(await api.call("ui-config"));
  } catch (error) {
    return notify("connect", `${error.message} Reload the page to try again.`);
  }
  connected = true;
  dismiss("connect");
  await Promise.all([listModels(), listServedTools()]);
  show();
}

for (const control of document.querySelectorAll("[data-icon]")) {
  control.prepend(icon(control.dataset.icon));
}
setUpSettings();
setUpMcpForm();
attachments.setUpAttachments();
bindKeys(prompt, () => conversation.turn?.stop());
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
// Send and Stop take each other's place, so the second half of a double click is for neither.
byId("send").onclick = ({ detail }) => detail < 2;
byId("stop").onclick = ({ detail }) => detail < 2 && conversation.turn?.stop();
byId("thinking").onchange = ({ target }) => change({ thinking: target.checked });
byId("tools").onchange = ({ target }) => change({ tools: target.checked });
byId("conversations").onclick = ({ target }) => target.href && byId("sidebar").hidePopover();
byId("new").onclick = startAnew;
byId("export").onclick = download;
addEventListener("hashchange", open);
settings.watch(show);
store.watch(async (id, elsewhere) => {
  if (elsewhere && id === conversation.header.id) await store.load(id).then(show);
  await showSidebar(conversation.header.id, remove);
});

await Promise.all([open(), connect()]);
byId("send").disabled = false;

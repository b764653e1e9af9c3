// A card for each MCP server. A change to one leaves the others, and what is typed in them, alone.

import { newId } from "./conversation.js";
import { button, byId, element } from "./dom.js";
import * as mcp from "./mcp-servers.js";

export function setUpMcpForm() {
  byId("open-settings").addEventListener("click", () => {
    byId("servers").replaceChildren(...mcp.servers().map(card));
  });
  byId("add-server").onclick = () => {
    const node = card({ id: newId(), name: "", url: "", headers: {} });
    byId("servers").append(node);
    node.querySelector("input").focus();
    node.scrollIntoView({ block: "nearest" });
  };
}

function card(server) {
  const { id } = server;
  const lines = Object.entries(server.headers ?? {}).map((pair) => pair.join(": "));
  const name = element("input", { value: server.name ?? "" });
  const url = element("input", { value: server.url, placeholder: "https://", inputMode: "url" });
  const headers = element("textarea", {
    value: lines.join("\n"),
    placeholder: "Authorization: Bearer …",
    spellcheck: false,
  });
  const checked = mcp.enabledServers().some((each) => each.id === id);
  const enabled = element("input", { type: "checkbox", role: "switch", checked });
  const status = element("p", { role: "status" });
  let saves = 0;

  const say = (text, className = "hint") => Object.assign(status, { textContent: text, className });

  async function save() {
    const mine = ++saves;
    try {
      const typed = { url: mcp.parseUrl(url.value), headers: mcp.parseHeaders(headers.value) };
      server = { ...server, ...typed, name: name.value.trim(), enabled: enabled.checked };
    } catch (error) {
      turnOff();
      return say(error.message, "error");
    }
    mcp.putServer(server);
    if (!server.enabled) return say("Saved. It is turned off.");
    say("Connecting…");
    const outcome = await mcp.clientOf(server).listTools().then(
      (tools) => [`Connected. Tools: ${tools.map((tool) => tool.name).join(", ") || "none"}.`],
      (error) => [error.message, "error"],
    );
    if (mine === saves) say(...outcome);
  }

  function turnOff() {
    enabled.checked = false;
    const saved = mcp.enabledServers().find((each) => each.id === id);
    if (saved) mcp.putServer({ ...saved, enabled: false });
  }

  function remove() {
    mcp.removeServer(id);
    node.remove();
    byId("add-server").focus();
  }

  url.oninput = turnOff; // Consent was for the old address.
  const node = element(
    "form",
    { className: "card", ariaLabel: "MCP server", onchange: save, onsubmit: () => false },
    element("label", {}, "Name", name),
    element("label", {}, "URL", url),
    element("label", { className: "wide" }, "Headers, one a line", headers),
    element(
      "div",
      { className: "row wide" },
      element("label", { className: "switch" }, enabled, "Enabled"),
      status,
      button("Remove", remove),
    ),
  );
  return node;
}

// The list of MCP servers, in the order that they were added: {id, name, url, headers, enabled}.

import { McpClient } from "./mcp-client.js";
import * as settings from "./settings.js";

const NAME = /^[-!#$%&'*+.^_`|~\w]+$/;
// The protocol sets these, or the browser would drop them without a word.
const RESERVED = new RegExp(
  "^(accept(-charset|-encoding)?|connection|content-(length|type)|cookie2?|date|dnt|expect|host|" +
    "keep-alive|mcp-(protocol-version|session-id)|origin|referer|set-cookie|te|trailer|" +
    "transfer-encoding|upgrade|via|(access-control-request|proxy|sec)-.*)$",
  "i",
);

const clients = new Map();

/** Each default joins the list once, turned off. From then on it is the user's to change. */
export function servers() {
  const defaults = settings.defaultOf("mcpServers");
  const stored = settings.get("mcpServers").filter((x) => x?.id && URL.canParse(x.url));
  const known = [...settings.get("mcpOffered"), ...stored.map(({ id }) => id)];
  const offered = defaults.map((server) => ({ ...server, id: offerId(server), enabled: false }));
  return [...stored, ...offered.filter(({ id }) => !known.includes(id))];
}

const offerId = ({ name, url }) => `${name} ${url}`;

export const enabledServers = () => servers().filter(({ enabled }) => String(enabled) === "true");
export const labelOf = ({ name, url }) => name || new URL(url).hostname;

export function putServer(server) {
  const all = servers();
  const at = all.findIndex(({ id }) => id === server.id);
  settings.set("mcpServers", at < 0 ? [...all, server] : all.with(at, server));
}

export function removeServer(id) {
  const rest = servers().filter((server) => server.id !== id);
  if (settings.defaultOf("mcpServers").some((server) => offerId(server) === id)) {
    settings.set("mcpOffered", [...settings.get("mcpOffered"), id]);
  }
  settings.set("mcpServers", rest);
}

/** The only way to a server, so that none is contacted once it is turned off or moved. */
export function clientOf({ id, url }) {
  const server = enabledServers().find((each) => each.id === id && each.url === url);
  if (!server) throw new Error("Its MCP server is turned off.");
  const key = JSON.stringify(server);
  if (!clients.has(key)) clients.set(key, new McpClient(server));
  return clients.get(key);
}

export function parseUrl(text) {
  const url = URL.canParse(text) && new URL(text);
  if (!url || !["http:", "https:"].includes(url.protocol)) {
    throw new Error("The URL must start with http:// or https://.");
  }
  if (url.username || url.password) throw new Error("A login belongs in an Authorization header.");
  return url.href;
}

/** From one "Name: value" a line. A value is sent as it is, whatever its scheme. */
export function parseHeaders(text) {
  const headers = new Map();
  text.split("\n").forEach((line, index) => {
    if (!line.trim()) return;
    const refuse = (why) => {
      throw new Error(`Header line ${index + 1}: ${why}.`);
    };
    const [first, ...rest] = line.split(":");
    const [name, value] = [first.trim(), rest.join(":").trim()];
    if (!NAME.test(name) || !value) refuse('write it as "Name: value"');
    if (!/^[\t -~]+$/.test(value)) refuse("the value must be printable ASCII");
    if (RESERVED.test(name)) refuse(`${name} is set by the browser or the protocol`);
    if (headers.has(name.toLowerCase())) refuse(`${name} is given twice`);
    headers.set(name.toLowerCase(), [name, value]);
  });
  return Object.fromEntries(headers.values());
}

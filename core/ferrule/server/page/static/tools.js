// The tools on offer: the server's, then those of each enabled MCP server in its order.

import * as api from "./api.js";
import { clientOf, enabledServers, labelOf } from "./mcp-servers.js";
import { dismiss, notify } from "./notices.js";

let served = [];

export const hasTools = () => served.length > 0 || enabledServers().length > 0;

export async function listServedTools() {
  try {
    served = await api.call("tools");
  } catch (error) {
    // 403 is for a page that was reached under a foreign name, where tools are never on offer.
    if ([403, 404].includes(error.status)) return;
    notify("tools", `No tools are listed. ${error.message}`);
  }
}

/** By name: `{definition, source, run(params, signal)}`. A source that fails is left out. */
export async function gatherTools(signal) {
  const lists = await Promise.all(enabledServers().map((server) => mcpTools(server, signal)));
  const tools = new Map();
  for (const tool of [...served.map(servedTool), ...lists.flat()]) {
    const { name } = tool.definition.function;
    if (tools.has(name)) notify(`twice ${name}`, `Two tools are named ${name}. The first is used.`);
    else tools.set(name, tool);
  }
  return tools;
}

function servedTool({ tool, definition, permissions }) {
  // The user's clock and time zone are the ones that matter.
  if (tool === "get_datetime") return { definition, source: "in this browser", run: localTime };
  const run = async (params, signal) => {
    const answer = await api.call("tools", { tool, params }, signal);
    if (answer.error) throw new Error(api.reason(answer));
    return answer.plain_text_response ?? JSON.stringify(answer);
  };
  const source = `on the server${permissions?.write ? ", where it may change things" : ""}`;
  return { definition, source, run };
}

function localTime() {
  const now = new Date();
  const { timeZone } = Intl.DateTimeFormat().resolvedOptions();
  return JSON.stringify({ local: now.toString(), utc: now.toISOString(), timezone: timeZone });
}

async function mcpTools(server, signal) {
  const label = labelOf(server);
  try {
    const listed = await clientOf(server).listTools(signal);
    dismiss(server.id);
    return listed.map(({ name, description, inputSchema }) => ({
      definition: {
        type: "function",
        function: {
          name: `${label}_${name}`.replace(/[^\w-]/g, "_"),
          description,
          parameters: inputSchema ?? { type: "object" },
        },
      },
      source: `at ${new URL(server.url).host}`,
      run: (params, running) => clientOf(server).callTool(name, params, running),
    }));
  } catch (error) {
    signal.throwIfAborted();
    notify(server.id, `The tools of ${label} are left out. ${error.message}`);
    return [];
  }
}

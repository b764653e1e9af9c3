// A client for the tools of an MCP server, over Streamable HTTP.

import { events } from "./sse.js";

const PROTOCOL = "2025-06-18";
const LIST_SECONDS = 15;
const CALL_SECONDS = 300;

export class McpClient {
  #server;
  #session = null; // The headers that the handshake settled on.
  #lastId = 0;

  constructor(server) {
    this.#server = server;
  }

  listTools(signal) {
    return within(LIST_SECONDS, signal, async (limited) => {
      const tools = [];
      let cursor;
      do {
        const page = await this.#request("tools/list", { cursor }, limited);
        if (!Array.isArray(page.tools)) throw new Error("It sent no list of tools.");
        tools.push(...page.tools);
        cursor = page.nextCursor;
      } while (cursor);
      return tools;
    });
  }

  async callTool(name, params, signal) {
    const result = await within(CALL_SECONDS, signal, (limited) =>
      this.#request("tools/call", { name, arguments: params }, limited),
    );
    const parts = (result.content ?? []).map((x) => x.text ?? x.resource?.text ?? `[${x.type}]`);
    const text = parts.join("\n") || JSON.stringify(result.structuredContent ?? {});
    if (result.isError) throw new Error(text);
    return text;
  }

  async #request(method, params, signal) {
    if (this.#session) {
      try {
        return await this.#exchange(method, params, this.#session, signal);
      } catch (error) {
        if (error.status !== 404) throw error; // 404: it forgot the session, and ran nothing.
      }
    }
    const session = {};
    const clientInfo = { name: "ferrule", version: "1" };
    const hello = { protocolVersion: PROTOCOL, capabilities: {}, clientInfo };
    const { protocolVersion } = await this.#exchange("initialize", hello, session, signal);
    session["MCP-Protocol-Version"] = protocolVersion ?? PROTOCOL;
    await this.#post({ method: "notifications/initialized" }, session, signal);
    this.#session = session;
    return this.#exchange(method, params, session, signal);
  }

  async #exchange(method, params, session, signal) {
    const id = ++this.#lastId;
    try {
      const response = await this.#post({ id, method, params }, session, signal);
      const named = response.headers.get("Mcp-Session-Id");
      if (named) session["Mcp-Session-Id"] = named;
      const streamed = response.headers.get("Content-Type")?.startsWith("text/event-stream");
      for await (const text of streamed ? events(response) : [await response.text()]) {
        const message = parsed(text);
        if (message?.method || message?.id !== id) continue;
        if (message.error) throw new Error(message.error.message);
        return message.result ?? {};
      }
      throw new Error("Its answer is not MCP.");
    } catch (error) {
      if (signal.aborted && method === "tools/call") {
        const notice = { method: "notifications/cancelled", params: { requestId: id } };
        this.#post(notice, session).catch(() => {});
      }
      throw error;
    }
  }

  async #post(message, session, signal) {
    const response = await fetch(this.#server.url, {
      method: "POST",
      body: JSON.stringify({ jsonrpc: "2.0", ...message }),
      headers: {
        ...this.#server.headers,
        ...session,
        Accept: "application/json, text/event-stream",
        "Content-Type": "application/json",
      },
      credentials: "omit",
      redirect: "error", // The user's consent, and the headers, are for this address alone.
      signal,
    }).catch(() => {
      throw new Error(`It cannot be reached, redirects, or does not allow ${origin} (CORS).`);
    });
    const { ok, status } = response;
    if (!ok) throw Object.assign(new Error(`It answered with status ${status}.`), { status });
    return response;
  }
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

async function within(seconds, signal, work) {
  const late = AbortSignal.timeout(1000 * seconds);
  try {
    return await work(signal ? AbortSignal.any([signal, late]) : late);
  } catch (error) {
    throw late.aborted ? new Error(`It did not answer within ${seconds} s.`) : error;
  }
}

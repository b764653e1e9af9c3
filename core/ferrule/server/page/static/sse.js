// Reads server-sent events.

/** Yields each event's data. `heard` is called whenever bytes arrive, a ping's too. */
export async function* events(response, heard = () => {}) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  let data = [];
  try {
    for (let part; !(part = await reader.read()).done; ) {
      heard();
      const lines = part.value.split("\n");
      lines[0] = partial + lines[0];
      partial = lines.pop();
      for (const line of lines) {
        if (line.startsWith("data:")) {
          data.push(line.slice(5).trim());
        } else if (!line.trim()) {
          if (data.some(Boolean)) yield data.join("\n");
          data = [];
        }
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

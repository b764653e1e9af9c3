// The list of stored conversations. Each is a link, so history and new tabs work as usual.

import { byId, element, iconButton } from "./dom.js";
import * as store from "./store.js";

let shown = "";

export async function showSidebar(current, remove) {
  const headers = await store.list();
  const wanted = JSON.stringify([current, headers.map(({ id, title }) => [id, title])]);
  if (wanted === shown) return; // Building it again would drop the focus.
  shown = wanted;
  const rows = headers.map(({ id, title }) => {
    const link = element("a", { href: `#${id}`, title, ariaCurrent: id === current }, title);
    const ask = () => confirm(`Delete "${title}" with all its branches?`) && remove(id);
    return element("li", {}, link, iconButton("trash", `Delete ${title}`, ask));
  });
  byId("conversations").replaceChildren(...rows);
}

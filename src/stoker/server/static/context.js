// The table of saved context: the prompt tokens found in each tier, and the bytes that it holds.

import { $, count, html, size } from "./dom.js";

const NAMES = { device: "KV pool", host: "RAM", disk: "Folder", valkey: "Valkey", lmcache: "LMCache" };
const sizeOrDash = (bytes) => (bytes === null || bytes === undefined ? "–" : size(bytes));

function row([tier, { hit_tokens, used_bytes, capacity_bytes, read_bytes, written_bytes }]) {
  const held = sizeOrDash(used_bytes) + (capacity_bytes ? ` of ${size(capacity_bytes)}` : "");
  const cells = [count(hit_tokens), held, sizeOrDash(read_bytes), sizeOrDash(written_bytes)];
  return html("tr", {}, html("th", { scope: "row" }, NAMES[tier]), ...cells.map((text) => html("td", {}, text)));
}

export function drawContext(status) {
  $("#context tbody").replaceChildren(...Object.entries(status.kv_tiers).map(row));
  $("#context-faults").hidden = !status.kv_faults;
  $("#context-faults").textContent = `Faults, each costing a recompute: ${count(status.kv_faults)}. See the log.`;
}

// The memory plan: a bar and its legend for the GPU and for the host.

import { $, html, size } from "./dom.js";

const NAMES = { gpu: "GPU", host: "Host" };

function budget([memory, { limit_bytes, parts }]) {
  const entries = Object.entries(parts).sort((a, b) => b[1] - a[1]);
  const used = entries.reduce((sum, [, bytes]) => sum + bytes, 0);
  const swatch = (part) => html("i", { "data-part": part });
  const bar = html("div", { class: "bar" });
  const legend = html("ul", {});
  for (const [part, bytes] of entries) {
    bar.appendChild(swatch(part)).style.width = `${(100 * bytes) / used}%`;
    legend.append(html("li", {}, swatch(part), part, html("span", { class: "note" }, size(bytes))));
  }
  const total = html("p", { class: "note" }, `${NAMES[memory]}: ${size(used)} of the ${size(limit_bytes)} available`);
  return html("div", { class: "budget" }, total, bar, legend);
}

export function drawMemory(budgets) {
  $("#memory").replaceChildren(...Object.entries(budgets).map(budget));
}

// The table of open and recent requests, with the figures that the log has, and a bar for a prompt under way.

import { $, count, html, percent } from "./dom.js";

const speed = (tokensPerSecond) => (tokensPerSecond ? tokensPerSecond.toFixed(tokensPerSecond < 100 ? 1 : 0) : "–");
let drawn = "";

function state({ is_open, status, finish_reason, prompt_tokens, timings }) {
  if (!is_open) return [`${status} ${finish_reason}`.trim()];
  if (!timings) return ["waiting"];
  const left = prompt_tokens - timings.cache_n;
  if (timings.prompt_n >= left) return ["answering"];
  const bar = html("progress", { value: timings.prompt_n, max: left, "aria-label": "The prompt's progress" });
  return [bar, ` ${percent(timings.prompt_n / left)}`];
}

function rows(request) {
  const { label, route, arrived_at, prompt_tokens, timings, remarks } = request;
  const figures = timings
    ? [count(timings.cache_n), speed(timings.prompt_per_second), count(timings.predicted_n), speed(timings.predicted_per_second)]
    : Array(4).fill("–");
  const time = new Date(1000 * arrived_at).toLocaleTimeString();
  const cells = [[time], state(request), [prompt_tokens ? count(prompt_tokens) : "–"], ...figures.map((text) => [text])];
  const name = html("th", { scope: "row" }, `${label} ${route.replace("POST ", "")}`);
  const row = html("tr", {}, name, ...cells.map((children) => html("td", {}, ...children)));
  const remark = html("td", { colspan: cells.length + 1, class: "note" }, remarks.join("; "));
  return remarks.length ? [row, html("tr", {}, remark)] : [row];
}

export function drawRequests(requests) {
  if (drawn === (drawn = JSON.stringify(requests))) return; // drawing again would lose a selection
  $("#recent").hidden = !requests.length;
  $("#recent tbody").replaceChildren(...requests.flatMap(rows));
}

// The row of live figures.

import { $, count, duration, percent } from "./dom.js";

const HISTORY = 60; // points in the speed's sparkline
const SPEED_READINGS = 3; // the speed is over this many, since one alone would hold too few tokens of a slow model
const speeds = [];
let readings = [];

function tile(id, value, note) {
  $(`${id} b`).textContent = value;
  $(`${id} .note`).textContent = note;
}

function drawSpeed(figures) {
  const earlier = readings.find((reading) => reading.tokens <= figures.tokens); // a restarted server counts from 0 again
  const speed = earlier ? (figures.tokens - earlier.tokens) / (figures.clock_s - earlier.clock_s) : 0;
  readings = [...readings, figures].slice(-SPEED_READINGS);
  if (speeds.push(speed) > HISTORY) speeds.shift();
  const top = Math.max(1, ...speeds);
  const points = speeds.map((value, index) => [HISTORY - speeds.length + index, 10 * (1 - value / top)]);
  $("#history").setAttribute("points", points.join(" "));
  const last = figures.last_tok_s === null ? "no answer yet" : `last answer ${figures.last_tok_s.toFixed(1)} tok/s`;
  tile("#speed", `${speed.toFixed(speed < 100 ? 1 : 0)} tok/s`, last);
}

function drawMisses(routing) {
  if (!routing?.totals.active) return tile("#misses", "–", routing ? "no answer yet" : "not collected");
  const { missing, active, link_bytes, tokens } = routing.totals;
  tile("#misses", percent(missing / active, 1), `${(link_bytes / 1e6 / tokens).toFixed(0)} MB per token`);
}

export function drawNoAnswer() {
  readings = [];
  tile("#speed", "Not answering", "");
  tile("#requests", "–", "");
}

export function drawTiles(figures) {
  const { status, last_first_token_s: first } = figures;
  drawSpeed(figures);
  tile("#first-token", first === null ? "–" : duration(first), "of the last request");
  tile("#requests", count(status.running), `running; ${count(status.waiting)} waiting`);
  tile("#kv", percent(status.kv_tokens_used / status.kv_tokens, 1), `of ${count(status.kv_tokens)} tokens`);
  drawMisses(figures.routing);
}

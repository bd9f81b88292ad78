// The heat map: one pixel for each layer and expert, which CSS stretches. The busiest experts are listed beside it.

import { $, count, html, percent } from "./dom.js";

const LISTED = 10;
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const canvas = $("#heat");
let routing = null;
let busiest = [];
let picked = null; // the cell under the pointer, or the one that a tap or the arrow keys chose

export function drawHeat(latest) {
  routing = latest;
  const { routes, totals } = routing;
  const most = Math.max(...routes.map((layer) => Math.max(...layer)));
  const mean = routes[0].reduce((sum, routed) => sum + routed) / routes[0].length;
  // Among hundreds of experts a few hot ones would leave the rest blank, so the mean gets at least 25% opacity.
  const gamma = mean < most / 4 ? Math.log(1 / 4) / Math.log(mean / most) : 1;
  [canvas.width, canvas.height] = [routes[0].length, routes.length];
  $("#heat-map").style.minWidth = `${canvas.width}px`; // narrower, the browser would leave experts out
  const context = canvas.getContext("2d");
  context.fillStyle = getComputedStyle(canvas).color;
  routes.forEach((counts, layer) =>
    counts.forEach((routed, expert) => {
      context.globalAlpha = (routed / most) ** gamma;
      context.fillRect(expert, layer, 1, 1);
    }),
  );
  $("#last-layer").textContent = canvas.height - 1;
  $("#last-expert").textContent = canvas.width - 1;
  $("#heat-most").textContent = `${percent(most / totals.tokens)} of tokens`;
  listBusiest();
  describe();
}

function listBusiest() {
  const cells = routing.routes.flatMap((counts, layer) => counts.map((routed, expert) => ({ layer, expert, routed })));
  busiest = cells.filter((cell) => cell.routed).sort((a, b) => b.routed - a.routed).slice(0, LISTED);
  const row = ({ layer, expert, routed }) => {
    const share = html("td", {}, percent(routed / routing.totals.tokens));
    return html("tr", {}, html("th", { scope: "row" }, `Layer ${layer}, expert ${expert}`), share);
  };
  $("#busiest tbody").replaceChildren(...busiest.map(row));
}

function describe() {
  const { routes, totals, experts_for_90pct } = routing;
  const routed = picked && routes[picked.layer]?.[picked.expert];
  const isPicked = Number.isInteger(routed);
  const note = isPicked
    ? `Layer ${picked.layer}, expert ${picked.expert}: ${count(routed)} of ${count(totals.tokens)} tokens.`
    : `In a layer, ${experts_for_90pct.toFixed(0)} of the ${canvas.width} experts take 90% of the routes.`;
  if ($("#heat-note").textContent !== note) $("#heat-note").textContent = note; // a screen reader reads each change
  $("#heat-cursor").hidden = !isPicked;
  if (!isPicked) return;
  const [width, height] = [100 / canvas.width, 100 / canvas.height];
  const box = { left: picked.expert * width, top: picked.layer * height, width, height };
  for (const [side, share] of Object.entries(box)) $("#heat-cursor").style[side] = `${share}%`;
}

function pick(layer, expert) {
  const within = (index, length) => Math.max(0, Math.min(Math.floor(index), length - 1));
  picked = { layer: within(layer, canvas.height), expert: within(expert, canvas.width) };
  describe();
}

function pickUnderPointer({ offsetX, offsetY }) {
  pick((offsetY / canvas.clientHeight) * canvas.height, (offsetX / canvas.clientWidth) * canvas.width);
}

function pickNone() {
  picked = null;
  describe();
}

canvas.addEventListener("mousemove", pickUnderPointer);
canvas.addEventListener("click", pickUnderPointer);
canvas.addEventListener("mouseleave", pickNone);
canvas.addEventListener("blur", pickNone);
canvas.addEventListener("keydown", (event) => {
  if (!(event.key in ARROWS)) return;
  event.preventDefault();
  const [down, right] = picked ? ARROWS[event.key].map((step) => step * (event.shiftKey ? 10 : 1)) : [0, 0];
  const from = picked ?? busiest[0];
  pick(from.layer + down, from.expert + right);
  $("#heat-cursor").scrollIntoView({ block: "nearest", inline: "nearest" });
});

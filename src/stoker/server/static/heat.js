// The heat map: one pixel for each layer and expert, which CSS stretches.

import { $, count, percent } from "./dom.js";

const canvas = $("#heat");
let routing = null;
let hovered = null;

export function drawHeat(latest) {
  routing = latest;
  const { routes, totals } = routing;
  const most = Math.max(...routes.map((layer) => Math.max(...layer)));
  const mean = routes[0].reduce((sum, routed) => sum + routed) / routes[0].length;
  // Among hundreds of experts a few hot ones would leave the rest blank, so the mean gets at least 25% opacity.
  const gamma = mean < most / 4 ? Math.log(1 / 4) / Math.log(mean / most) : 1;
  [canvas.width, canvas.height] = [routes[0].length, routes.length];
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
  describe();
}

function describe() {
  const { routes, totals, experts_for_90pct } = routing;
  const routed = hovered && routes[hovered.layer]?.[hovered.expert];
  $("#heat-note").textContent = Number.isInteger(routed)
    ? `Layer ${hovered.layer}, expert ${hovered.expert}: ${count(routed)} of ${count(totals.tokens)} tokens.`
    : `In a layer, ${experts_for_90pct.toFixed(0)} of the ${canvas.width} experts take 90% of the routes.`;
}

function onPointer(event) {
  const layer = Math.floor((event.offsetY / canvas.clientHeight) * canvas.height);
  const expert = Math.floor((event.offsetX / canvas.clientWidth) * canvas.width);
  hovered = event.type === "mouseleave" ? null : { layer, expert };
  describe();
}

canvas.addEventListener("mousemove", onPointer);
canvas.addEventListener("mouseleave", onPointer);

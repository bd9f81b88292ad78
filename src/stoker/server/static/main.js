// Polls the server's figures and hands them to each part of the page.

import "./chat.js";
import { drawContext } from "./context.js";
import { drawCurve } from "./curve.js";
import { $ } from "./dom.js";
import { drawHeat } from "./heat.js";
import { drawMemory } from "./memory.js";
import { call, hasKey, setKey } from "./server.js";
import { drawTiles } from "./tiles.js";

const PERIOD_MS = 1000;

function draw(figures) {
  const { model, status, routing } = figures;
  const routed = routing?.totals.steps > 0;
  document.title = `${model} · Stoker`;
  $("#model").textContent = model;
  $("#backend").textContent = `${status.backend} backend, ${status.memory.gpu ? "with a GPU" : "on the CPU"}`;
  $("main").hidden = false;
  $("#no-routing").hidden = routed;
  $("#stats-off").hidden = routing !== null;
  $("#stats-empty").hidden = routing === null;
  for (const card of document.querySelectorAll(".routing")) card.hidden = !routed;
  drawTiles(figures);
  drawMemory(status.memory);
  drawContext(status);
  if (routed) {
    drawHeat(routing);
    drawCurve(routing);
  }
}

function showProblem(message) {
  $("#problem").hidden = !message;
  $("#problem").textContent = message;
}

function askForKey() {
  showProblem(null);
  $("main").hidden = true;
  $("#unlock").hidden = false;
  $("#wrong-key").hidden = !hasKey();
  $("#key").select();
}

async function poll() {
  let figures;
  try {
    if (!document.hidden) figures = await (await call("page/figures")).json();
  } catch (error) {
    if (error.status === 401) return askForKey();
    showProblem("The server is not answering. These figures are the last that it gave.");
  }
  setTimeout(poll, PERIOD_MS);
  if (figures) {
    showProblem(figures.error);
    draw(figures);
  }
}

$("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  $("#unlock").hidden = true;
  setKey($("#key").value.trim());
  poll();
});

poll();

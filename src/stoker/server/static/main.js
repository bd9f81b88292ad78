// Polls the server's figures and hands them to each part of the page.

import "./chat.js";
import { drawContext } from "./context.js";
import { drawCurve } from "./curve.js";
import { $ } from "./dom.js";
import { drawHeat } from "./heat.js";
import { drawMemory } from "./memory.js";
import { drawRequests } from "./requests.js";
import { call, hasKey, NOT_ANSWERING, setKey } from "./server.js";
import { drawNoAnswer, drawTiles } from "./tiles.js";

const PERIOD_MS = 1000;
const PATIENCE_MS = 3000; // a suspended server accepts connections and says nothing, so only the wait can tell
const GIVE_UP_MS = 30_000; // then a new connection is tried
let endPause = null;

function draw(figures) {
  const { model, status, routing } = figures;
  const routed = routing?.totals.steps > 0;
  const kind = status.is_dense ? "dense model" : `${status.backend} backend`;
  document.title = `${model} · Stoker`;
  $("#model").textContent = model;
  const place = status.memory.gpu ? "with a GPU" : "on the CPU";
  $("#backend").textContent = `${kind}, ${status.is_sleeping ? "asleep" : place}`;
  $("#unlock").hidden = true;
  $("main").hidden = false;
  $("main").classList.remove("stale");
  $("#misses").hidden = status.is_dense;
  $("#no-routing").hidden = routed || status.is_dense;
  $("#stats-off").hidden = routing !== null;
  $("#stats-empty").hidden = routing === null;
  for (const card of document.querySelectorAll(".routing")) card.hidden = !routed;
  drawTiles(figures);
  drawRequests(figures.requests);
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

function askForKey(wasWrong) {
  showProblem(null);
  $("main").hidden = true;
  const isNew = $("#unlock").hidden || (wasWrong && $("#wrong-key").hidden);
  $("#unlock").hidden = false;
  $("#wrong-key").hidden = !wasWrong;
  if (isNew) $("#key").select();
}

function showNoAnswer(message = NOT_ANSWERING) {
  $("#unlock").hidden = true;
  showProblem($("main").hidden ? message : `${message} The faded figures are the last that it gave.`);
  $("main").classList.add("stale");
  drawNoAnswer();
}

async function refresh() {
  const [sentKey, impatience] = [hasKey(), setTimeout(showNoAnswer, PATIENCE_MS)];
  let figures;
  try {
    figures = await (await call("page/figures", { signal: AbortSignal.timeout(GIVE_UP_MS) })).json();
  } catch (error) {
    return error.status === 401 ? askForKey(sentKey) : showNoAnswer(error.status && error.message);
  } finally {
    clearTimeout(impatience);
  }
  showProblem(figures.error);
  draw(figures);
}

$("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  $("#wrong-key").hidden = true;
  setKey($("#key").value.trim());
  endPause();
});

// Polling goes on under the key's form too, since the server may come back without a key.
for (;;) {
  if (!document.hidden) await refresh().catch(reportError);
  await new Promise((resolve) => setTimeout((endPause = resolve), PERIOD_MS));
}

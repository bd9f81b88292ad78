// The chat box, a client of the server's own Chat Completions. The turns on the screen are exactly those that the model
// is sent: a question that got no answer goes back to the box.

import { Attachments } from "./attachments.js";
import { $ } from "./dom.js";
import { call, events, NOT_ANSWERING } from "./server.js";
import { Turn } from "./turn.js";

const [log, box] = [$("#turns"), $("#question")];
const attached = new Attachments($("#attached"), $("#chat"), showProblem);
let turns = [];
let openRequest = null; // its AbortController

function add(turn) {
  turns.push(turn);
  log.append(turn.element);
  return turn;
}

function takeBack() {
  const { question, images, element } = turns.pop();
  element.remove();
  attached.add(images);
  box.value = box.value.trim() ? `${question}\n\n${box.value}` : question;
}

function showProblem(message) {
  $("#unsent").hidden = !message;
  $("#unsent p").textContent = message;
}

// Follows the text as it grows, unless the reader has scrolled up.
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function drawControls() {
  $("#send").hidden = openRequest !== null;
  $("#stop").hidden = openRequest === null;
  $("#unfinished").hidden = !["stopped", "limit", "failed"].includes(turns.at(-1)?.end);
  box.style.height = "0";
  box.style.height = `${box.scrollHeight + 2}px`;
}

// The chat lasts as long as the tab, like the key.
function save() {
  try {
    sessionStorage.setItem("chat", JSON.stringify({ turns, draft: box.value, images: attached.urls }));
  } catch {
    sessionStorage.removeItem("chat"); // it is beyond the browser's quota, and a reload must not bring an older one back
  }
}

function restore() {
  const saved = JSON.parse(sessionStorage.getItem("chat")) ?? { turns: [], draft: "" };
  box.value = saved.draft;
  attached.add(saved.images ?? []);
  for (const turn of saved.turns) add(new Turn({ ...turn, end: turn.end ?? "stopped" }));
  if (turns.at(-1)?.end === "stopped" && turns.at(-1).isEmpty) takeBack();
}

/** Streams into the last turn, after any answer that it already has. Returns how the answer ended. */
async function stream(turn, signal) {
  const body = JSON.stringify({
    messages: turns.flatMap((each) => each.messages),
    continue_final_message: !turn.isEmpty,
    stream: true,
    stream_options: { include_usage: true },
  });
  let [reason, tokens, frame] = [null, 0, null];
  for await (const { choices, usage } of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    turn.reasoning += choices[0]?.delta.reasoning_content ?? "";
    turn.answer += choices[0]?.delta.content ?? "";
    reason ??= choices[0]?.finish_reason;
    tokens = usage?.total_tokens ?? tokens;
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => following(() => turn.draw()));
  }
  if (!reason) throw new Error(NOT_ANSWERING);
  if (reason !== "length") return "done";
  const [model] = (await (await call("v1/models", { signal })).json()).data;
  return tokens < model.max_model_len ? "limit" : "context";
}

async function answer(turn) {
  const request = (openRequest = new AbortController());
  turn.end = null;
  turn.draw();
  showProblem(null);
  drawControls();
  log.scrollTop = log.scrollHeight;
  try {
    turn.end = await stream(turn, request.signal);
  } catch (error) {
    turn.end = request.signal.aborted ? "stopped" : "failed";
    turn.error = error.code === "context_length_exceeded" ? `${error.message} Clear starts a new chat.` : error.message;
  }
  openRequest = null;
  following(() => {
    turn.draw();
    if (turn === turns.at(-1) && turn.isEmpty && ["stopped", "failed"].includes(turn.end)) {
      takeBack();
      if (turn.end === "failed") showProblem(turn.error);
    }
    drawControls();
  });
  save();
}

function send() {
  if (openRequest || !(box.value.trim() || attached.urls.length)) return;
  const question = box.value.replace(/^\s*\n/, "").trimEnd(); // the first line keeps its indentation
  box.value = "";
  answer(add(new Turn({ question, images: attached.take() })));
}

const ACTIONS = {
  "#send": send,
  "#retry": send,
  "#stop": () => openRequest.abort(),
  "#continue": () => answer(turns.at(-1)),
  "#again": () => answer(Object.assign(turns.at(-1), { reasoning: "", answer: "" })),
  "#clear": () => {
    openRequest?.abort();
    turns = [];
    log.replaceChildren();
    attached.take();
    showProblem(null);
    drawControls();
    save();
  },
};

for (const [button, act] of Object.entries(ACTIONS)) {
  $(button).addEventListener("click", (event) => {
    if (event.detail < 2) act(); // Stop takes Send's place, and so gets the second half of a double click
    box.focus();
  });
}

box.addEventListener("keydown", (event) => {
  // Enter also confirms a word in an input method. Safari ends the composition first, and tells only by the code 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
});

box.addEventListener("input", drawControls);
addEventListener("beforeunload", () => openRequest?.abort()); // or the browser's own abort would look like a failure
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save); // a phone may discard a hidden tab without another event

restore();
// Nothing has a size until the page is shown, which is after the server's first figures.
new ResizeObserver((_, observer) => {
  if (!log.clientWidth) return;
  observer.disconnect();
  drawControls();
  log.scrollTop = log.scrollHeight;
}).observe(log);

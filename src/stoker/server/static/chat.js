// The chat box, a client of the server's own Chat Completions.

import { $, html } from "./dom.js";
import { call, events } from "./server.js";

const turns = $("#turns");
let messages = [];
let openRequest = null; // its AbortController

function setOpenRequest(controller) {
  openRequest = controller;
  $("#send").hidden = $("#send").disabled = controller !== null;
  $("#stop").hidden = controller === null;
}

// Follows the text as it grows, unless the reader has scrolled up.
function append(parent, child) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 8;
  parent.append(child);
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

async function ask(content) {
  const [conversation, question] = [messages, { role: "user", content }];
  const [thought, answer] = [html("p", { class: "thought note" }), html("p", { class: "assistant" })];
  turns.append(html("p", { class: "user" }, content), thought, answer);
  turns.scrollTop = turns.scrollHeight;
  setOpenRequest(new AbortController());
  try {
    const body = JSON.stringify({ messages: [...conversation, question], stream: true });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: openRequest.signal });
    for await (const { choices } of events(response)) {
      const { reasoning_content: reasoning, content: text } = choices[0].delta;
      if (reasoning) append(thought, reasoning);
      append(answer, text);
    }
  } catch (error) {
    if (!openRequest.signal.aborted) append(turns, html("p", { class: "error" }, error.message));
  }
  // A question without an answer is forgotten, since templates want the roles to alternate.
  if (answer.textContent) conversation.push(question, { role: "assistant", content: answer.textContent });
  else answer.remove();
  setOpenRequest(null);
}

$("#ask").addEventListener("submit", (event) => {
  event.preventDefault();
  ask($("#question").value);
  $("#question").value = "";
});

$("#stop").addEventListener("click", () => openRequest.abort());

$("#clear").addEventListener("click", () => {
  openRequest?.abort();
  messages = [];
  turns.replaceChildren();
});

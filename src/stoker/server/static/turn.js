// One question and its answer, on the screen.

import { html } from "./dom.js";
import { drawMarkdown } from "./markdown.js";

// What is said under an answer that did not come to its own end.
const MARKS = {
  stopped: "Stopped.",
  limit: "The answer was cut off at the server's limit for one answer.",
  context: "The answer was cut off, since the context is full. Clear the chat, or serve with a larger --max-model-len.",
};

export class Turn {
  #element;
  #thinking;
  #thought;
  #answer;
  #mark;
  #wasThinking = false;

  /** `end` is null while the answer streams, and then "done", "failed" (with an `error`) or a key of MARKS. */
  constructor({ question, images = [], reasoning = "", answer = "", end = null, error = "" }) {
    Object.assign(this, { question, images, reasoning, answer, end, error });
    this.#thought = html("p", { class: "thought note" });
    this.#thinking = html("details", {}, html("summary", { class: "note" }, "Reasoning"), this.#thought);
    this.#answer = html("div", { class: "assistant" });
    this.#mark = html("p", {});
    const asked = html("p", { class: "user" }, question);
    asked.hidden = !question;
    const shown = html("div", { class: "images" }, ...images.map((src) => html("img", { src, alt: "Your image" })));
    this.#element = html("div", { class: "turn" }, shown, asked, this.#thinking, this.#answer, this.#mark);
    this.draw();
  }

  get element() {
    return this.#element;
  }

  get isEmpty() {
    return !this.reasoning && !this.answer;
  }

  get messages() {
    const answer = { role: "assistant", content: this.answer, reasoning_content: this.reasoning };
    const images = this.images.map((url) => ({ type: "image_url", image_url: { url } }));
    const content = images.length ? [...images, { type: "text", text: this.question }] : this.question;
    return [{ role: "user", content }, ...(this.isEmpty ? [] : [answer])];
  }

  draw() {
    // The reasoning folds once, when the answer begins, and after that is the reader's to open.
    const isThinking = !this.answer;
    if (isThinking !== this.#wasThinking) this.#thinking.open = this.#wasThinking = isThinking;
    this.#thinking.hidden = !this.reasoning;
    if (this.#thought.textContent !== this.reasoning) this.#thought.textContent = this.reasoning;
    drawMarkdown(this.#answer, this.answer);
    this.#element.setAttribute("aria-busy", this.end === null);
    this.#mark.className = this.end === "failed" ? "mark error" : "mark note";
    this.#mark.textContent = this.end === "failed" ? `The answer broke off. ${this.error}` : (MARKS[this.end] ?? "");
  }
}

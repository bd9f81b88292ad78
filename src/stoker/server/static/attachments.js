// The images that have been pasted or dropped on the chat, and wait to be sent with the next question.

import { html } from "./dom.js";
import { call } from "./server.js";

const MAX_BYTES = 32 * 2 ** 20; // the server's limit

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

export class Attachments {
  #list;
  #showProblem;

  /** Shows in `list` what is pasted or dropped on `area`. */
  constructor(list, area, showProblem) {
    [this.#list, this.#showProblem] = [list, showProblem];
    area.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    area.addEventListener("drop", (event) => this.#receive(event, event.dataTransfer));
    area.addEventListener("paste", (event) => {
      // A spreadsheet copies its cells both as text and as a picture, and the text is what was meant.
      if (!event.clipboardData.types.includes("text/rtf")) this.#receive(event, event.clipboardData);
    });
  }

  get urls() {
    return [...this.#list.querySelectorAll("img")].map((image) => image.src);
  }

  add(urls) {
    for (const src of urls) {
      const button = html("button", { class: "quiet", title: "Remove" }, html("img", { src, alt: "Remove this image" }));
      button.addEventListener("click", () => button.remove());
      this.#list.append(button);
    }
  }

  take() {
    const { urls } = this;
    this.#list.replaceChildren();
    return urls;
  }

  async #receive(event, { files: [...files] }) {
    if (!files.length) return;
    event.preventDefault();
    try {
      const [model] = (await (await call("v1/models")).json()).data;
      if (!model.input_modalities.includes("image")) throw new Error("This model cannot see images.");
      for (const file of files) {
        if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not an image.`);
        if (file.size > MAX_BYTES) throw new Error(`${file.name} is over the limit of ${MAX_BYTES / 2 ** 20} MiB.`);
        this.add([await dataUrl(file)]);
      }
      this.#showProblem(null);
    } catch (error) {
      this.#showProblem(error.message);
    }
  }
}

// Shows a model's Markdown. markdown-it only parses: the elements are built here, and its text becomes text nodes.

import { html } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

// HTML, links and images stay as the model wrote them, so an answer can neither load anything nor hide an address.
// So do line breaks and indentation, since models write code without fences too.
const parser = new MarkdownIt({ html: false }).disable(["link", "image", "autolink", "reference", "newline"]);

/** Fills `parent`. Blocks that have not changed are kept, with the reader's selection in them, as an answer grows. */
export function drawMarkdown(parent, text) {
  const blocks = [...build(html("div", {}), parser.parse(text, {})).children];
  blocks.forEach((block, index) => {
    const old = parent.children[index];
    if (!old) parent.append(block);
    else if (!old.isEqualNode(block)) old.replaceWith(block);
  });
  while (parent.children.length > blocks.length) parent.lastChild.remove();
}

function build(root, tokens) {
  let parent = root;
  for (const token of tokens) {
    if (token.nesting > 0) parent = parent.appendChild(container(token));
    else if (token.nesting < 0) parent = parent.parentNode;
    else if (token.type === "inline") build(parent, token.children);
    else parent.append(leaf(token));
  }
  return root;
}

function container(token) {
  // An answer's headings rank below the page's own.
  const element = html(token.type === "heading_open" ? `h${Math.min(Number(token.tag[1]) + 2, 6)}` : token.tag, {});
  if (token.attrGet("start") !== null) element.start = token.attrGet("start");
  if (token.attrGet("style")) element.className = token.attrGet("style").replace("text-align:", "align-");
  return element;
}

function leaf({ type, content }) {
  if (type === "fence" || type === "code_block") return codeBlock(content.replace(/\n$/, ""));
  if (type === "code_inline") return html("code", {}, content);
  if (type === "hardbreak") return html("br", {});
  return type === "hr" ? html("hr", {}) : content;
}

function codeBlock(code) {
  const block = html("div", { class: "code" }, html("pre", {}, code));
  if (navigator.clipboard) { // browsers have none over plain HTTP to another machine
    const copy = block.appendChild(html("button", { class: "quiet small" }, "Copy"));
    copy.addEventListener("click", async () => {
      await navigator.clipboard.writeText(code);
      copy.textContent = "Copied";
      setTimeout(() => (copy.textContent = "Copy"), 1500);
    });
  }
  return block;
}

// Requests to the server, with the API key if one was entered. The key lasts as long as the tab.

export const NOT_ANSWERING = "The server is not answering.";

export const hasKey = () => sessionStorage.getItem("key") !== null;

export function setKey(key) {
  // A header holds bytes, and the server expects UTF-8.
  sessionStorage.setItem("key", String.fromCharCode(...new TextEncoder().encode(key)));
}

// Each browser has words of its own for a failed connection, such as "Failed to fetch", and none says what is wrong.
function notAnswering() {
  throw new Error(NOT_ANSWERING);
}

export async function call(path, options = {}) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem("key")}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(notAnswering);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({})); // a proxy's error is not ours, and seldom JSON
  const message = error?.message ?? `${NOT_ANSWERING} Its address gave the status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, code: error?.code });
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(notAnswering);
  let rest = "";
  for (let read = await next(); !read.done; read = await next()) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]" || block.startsWith(":")) continue; // a comment only keeps the stream alive
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

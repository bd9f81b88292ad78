// Requests to the server, with the API key if one was entered. The key lasts as long as the tab.

export const hasKey = () => sessionStorage.getItem("key") !== null;

export function setKey(key) {
  // A header holds bytes, and the server expects UTF-8.
  sessionStorage.setItem("key", String.fromCharCode(...new TextEncoder().encode(key)));
}

export async function call(path, options = {}) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem("key")}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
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

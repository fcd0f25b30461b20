
// The conversation: it sends Chat Completions requests to the server that the page came from, and shows their streams.

/** The ids of the fields that survive a reload of the tab. */
const SETTINGS = ["key", "system", "temperature", "limit", "effort"];
const RETRY_MILLISECONDS = 2000;
/** The view follows a reply while it is scrolled to within this many pixels of the end. */
const FOLLOW_PIXELS = 60;

const byId = (id) => document.getElementById(id);

/** The turns so far. Each has its `message`, as the API takes it, and its `node`. */
let turns = [];
/** The data URLs of the images for the next message. */
let attachments = [];
/** The AbortController of the reply that is under way. */
let running = null;

/** Sends a request, and throws the server's message if it is refused. The path is relative, for proxies with a prefix. */
async function request(path, options = {}) {
  const key = byId("key").value.trim();
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  let message = body?.error?.message ?? `The server answered ${response.status}.`;
  if (response.status === 401) {
    message = key ? "The API key is wrong." : "This server needs an API key.";
    byId("settings").showModal();
  }
  throw Object.assign(new Error(message), { status: response.status });
}

/** Yields the objects of a stream of server-sent events, and throws if it fails or breaks off. */
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function listModels() {
  try {
    const { data } = await (await request("v1/models")).json();
    const chosen = byId("model").value;
    byId("model").replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === chosen)));
    notify("");
  } catch (error) {
    notify(error.message);
    if (error.status === 503) setTimeout(listModels, RETRY_MILLISECONDS);
  }
}

function notify(text) {
  byId("notice").textContent = text;
}

/** Makes a change to the conversation, and keeps its end in view unless the user has scrolled away. */
function following(change) {
  const scroller = byId("scroller");
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
  change();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function setTurns(newTurns) {
  turns = newTurns;
  byId("turns").replaceChildren(...turns.map((turn) => turn.node));
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

/** A turn of the assistant, which grows as its events arrive. */
class Reply {
  message = { role: "assistant", content: "", reasoning_content: "" };
  #thoughts = element("div", {});
  #reasoning = element("details", { className: "reasoning", hidden: true }, element("summary", {}, "Reasoning"), this.#thoughts);
  #answer = element("div", { className: "answer" });
  #speeds = element("span", { className: "speeds" }, "Waiting for the model…");
  #about = element("div", { className: "about" }, this.#speeds);
  node = element("article", { className: "assistant" }, this.#reasoning, this.#answer, this.#about);
  /** The parts of the line under the reply, once it has finished. */
  #summary = ["Stopped"];
  #isDrawPending = false;

  get isEmpty() {
    return this.message.content === "" && this.message.reasoning_content === "";
  }

  add(event) {
    const { delta, finish_reason } = event.choices[0] ?? {};
    if (event.timings) this.#summary = describeSpeeds(event.timings, finish_reason);
    if (!delta?.content && !delta?.reasoning_content) return;
    // The reasoning is open while it is all that there is to read.
    if (this.isEmpty || (delta.content && !this.message.content)) this.#reasoning.open = !delta.content;
    this.#speeds.textContent = "";
    this.message.content += delta.content ?? "";
    this.message.reasoning_content += delta.reasoning_content ?? "";
    if (!this.#isDrawPending) requestAnimationFrame(() => this.#draw());
    this.#isDrawPending = true;
  }

  finish() {
    this.#draw();
    const retryButton = element("button", { className: "quiet retry", onclick: retry }, "Retry");
    following(() => {
      this.#speeds.textContent = this.#summary.join(" · ");
      this.#about.append(copyButton(() => this.message.content), retryButton);
    });
  }

  #draw() {
    this.#isDrawPending = false;
    following(() => {
      this.#reasoning.hidden = this.message.reasoning_content === "";
      this.#thoughts.textContent = this.message.reasoning_content;
      // Blocks that have not changed stay, so that text in them can be selected.
      const blocks = renderMarkdown(this.message.content);
      const shown = [...this.#answer.children];
      let kept = 0;
      while (kept < shown.length && shown[kept].isEqualNode(blocks[kept] ?? null)) kept += 1;
      shown.slice(kept).forEach((block) => block.remove());
      this.#answer.append(...blocks.slice(kept));
    });
  }
}

function describeSpeeds(timings, finishReason) {
  const speed = (rate) => (rate ? ` at ${rate.toFixed(1)} tok/s` : "");
  const cached = timings.cache_n > 0 ? ` (${timings.cache_n} cached)` : "";
  return [
    `Prompt ${timings.prompt_n + timings.cache_n} tokens${cached}${speed(timings.prompt_per_second)}`,
    `reply ${timings.predicted_n} tokens${speed(timings.predicted_per_second)}`,
    ...(finishReason === "length" ? ["cut off at the limit"] : []),
  ];
}

function requestBody(history) {
  const value = (id) => byId(id).value || undefined;
  const number = (id) => value(id) && Number(value(id));
  const system = value("system") ? [{ role: "system", content: value("system") }] : [];
  return JSON.stringify({
    model: value("model"),
    messages: [...system, ...history.map((turn) => turn.message)],
    temperature: number("temperature"),
    max_tokens: number("limit"),
    reasoning_effort: value("effort"),
    stream: true,
    timings: true,
  });
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Stop" : "Send";
}

/** Streams a reply to these turns. If it fails before it has begun, the conversation is as before and this gives false. */
async function respond(history) {
  const before = turns;
  const reply = new Reply();
  notify("");
  setRunning(new AbortController());
  setTurns([...history, reply]);
  let hasFailed = false;
  try {
    const options = { method: "POST", body: requestBody(history), signal: running.signal };
    for await (const event of readEvents(await request("v1/chat/completions", options))) reply.add(event);
  } catch (error) {
    if (error.name !== "AbortError") notify(error.message);
    // A new chat may have taken the reply's place.
    hasFailed = reply.isEmpty && turns.includes(reply);
  }
  setRunning(null);
  if (hasFailed) setTurns(before);
  else reply.finish();
  return !hasFailed;
}

function retry() {
  if (!running) respond(turns.slice(0, -1));
}

async function send() {
  const text = byId("message").value.trim();
  const images = attachments;
  if (running || (text === "" && images.length === 0)) return;
  const imageParts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const message = { role: "user", content: images.length > 0 ? [...imageParts, { type: "text", text }] : text };
  const pictures = images.map((src) => element("img", { src, alt: "An attached image" }));
  const node = element("article", { className: "user" }, ...pictures, text);
  setDraft("", []);
  if (!(await respond([...turns, { message, node }]))) {
    setDraft([text, byId("message").value].filter(Boolean).join("\n"), [...images, ...attachments]);
  }
}

function setDraft(text, images) {
  byId("message").value = text;
  fitMessage();
  setAttachments(images);
}

function fitMessage() {
  const box = byId("message");
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
}

function setAttachments(images) {
  attachments = images;
  const thumbnail = (src, index) => {
    const onclick = () => setAttachments(images.filter((_, other) => other !== index));
    return element("button", { title: "Remove", onclick }, element("img", { src, alt: "Remove this image" }));
  };
  byId("attachments").replaceChildren(...images.map(thumbnail));
}

async function attach(files) {
  for (const file of [...files]) {
    if (!byId("files").accept.split(",").includes(file.type)) {
      notify(`${file.name} is not a PNG, JPEG or WebP image.`);
      continue;
    }
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => (reader.onloadend = resolve));
    if (reader.error) notify(`${file.name} cannot be read.`);
    else setAttachments([...attachments, reader.result]);
  }
}

/** Attaches the files of a paste or a drop, if it has any. */
function attachTransferred(event) {
  const { files } = event.clipboardData ?? event.dataTransfer;
  if (files.length === 0) return;
  event.preventDefault();
  attach(files);
}

for (const id of SETTINGS) {
  byId(id).value = sessionStorage.getItem(id) ?? "";
  byId(id).oninput = () => sessionStorage.setItem(id, byId(id).value);
}
byId("open-settings").onclick = () => byId("settings").showModal();
byId("settings").onsubmit = () => setTimeout(listModels);
byId("new").onclick = () => {
  running?.abort();
  notify("");
  setTurns([]);
  byId("message").focus();
};
byId("send").onclick = () => (running ? running.abort() : send());
byId("message").oninput = fitMessage;
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
document.onpaste = attachTransferred;
document.ondrop = attachTransferred;
document.ondragover = (event) => event.preventDefault();
listModels();

// OpenAI's and Anthropic's Node SDKs, against the scripted model that ../test_node.py serves.

import assert from "node:assert/strict";
import { test } from "node:test";

import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";

const { TENSORWELD_URL: url, TENSORWELD_API_KEY: apiKey } = process.env;
assert.ok(url && apiKey, "TENSORWELD_URL and TENSORWELD_API_KEY name the server");
const gpt = new OpenAI({ baseURL: `${url}/v1`, apiKey, maxRetries: 0 });
const claude = new Anthropic({ baseURL: url, apiKey, maxRetries: 0 });

const REASONING = "Look it up.";
const ANSWER = "On it.";
const ARGUMENTS = { city: "Oslo" };
const SCHEMA = { type: "object", properties: { city: { type: "string" } } };
// The model reasons and answers. Then it writes end tokens, which have no text, so the server sends keep-alives.
// There must be enough of them to outlast the 10 ms between keep-alives on a fast machine.
const FALLING_SILENT = { model: "any", ignore_eos: true, draft: false, n_predict: 4000 };

async function eventsOf(stream) {
  const events = [];
  for await (const event of stream) events.push(structuredClone(event));
  return events;
}

test("a streamed response keeps its reasoning and its text through keep-alives", async () => {
  const stream = gpt.responses.stream({ ...FALLING_SILENT, input: "T" });
  const events = await eventsOf(stream);
  const texts = (response) => response.output.map((item) => item.content[0].text);
  const keepAlive = events.findLast((event) => event.type === "response.in_progress");
  assert.deepEqual(texts(keepAlive.response), [REASONING, ANSWER]);
  assert.deepEqual(texts(await stream.finalResponse()), [REASONING, ANSWER]);
});

test("a streamed call is parsed, and its response is stored until it is deleted", async () => {
  const tools = [{ type: "function", name: "weather", parameters: SCHEMA, strict: false }];
  const first = await gpt.responses.stream({ model: "any", input: "C", tools }).finalResponse();
  const call = first.output.at(-1);
  assert.deepEqual([call.name, JSON.parse(call.arguments)], ["weather", ARGUMENTS]);
  assert.equal((await gpt.responses.retrieve(first.id)).output.at(-1).call_id, call.call_id);

  // JavaScript cuts this string inside a character.
  const result = { type: "function_call_output", call_id: call.call_id, output: `${"😀".slice(0, 1)}T` };
  const input = [{ role: "user", content: "C" }, ...first.output.map(({ id }) => ({ type: "item_reference", id })), result];
  assert.equal((await gpt.responses.create({ model: "any", input, tools })).output_text, ANSWER);
  await gpt.responses.delete(first.id);
  await assert.rejects(gpt.responses.retrieve(first.id), OpenAI.NotFoundError);
});

test("a streamed chat completion has reasoning, text and keep-alives", async () => {
  const stream = gpt.chat.completions.stream({ ...FALLING_SILENT, messages: [{ role: "user", content: "T" }] });
  const deltas = (await eventsOf(stream)).map((chunk) => chunk.choices[0].delta);
  assert.equal(deltas.map((delta) => delta.reasoning_content ?? "").join(""), REASONING);
  assert.deepEqual(deltas.slice(-2), [{}, {}]);
  assert.equal(await stream.finalContent(), ANSWER);
});

test("a streamed chat completion calls a custom tool with free text", async () => {
  const tools = [{ type: "custom", custom: { name: "patch" } }];
  const stream = gpt.chat.completions.stream({ model: "any", messages: [{ role: "user", content: "P" }], tools });
  const [call] = (await stream.finalMessage()).tool_calls;
  assert.deepEqual(call.custom, { name: "patch", input: 'a "b"' });
});

test("a streamed message keeps its thinking and its text through keep-alives", async () => {
  const request = { ...FALLING_SILENT, max_tokens: 4000, thinking: { type: "adaptive" } };
  const stream = claude.messages.stream({ ...request, messages: [{ role: "user", content: "T" }] });
  const deltas = (await eventsOf(stream)).filter((event) => event.type === "content_block_delta");
  assert.deepEqual(deltas.at(-1).delta, { type: "text_delta", text: "" });
  const [thinking, text] = (await stream.finalMessage()).content;
  assert.deepEqual([thinking.thinking, text.text], [REASONING, ANSWER]);
});

test("a streamed message's call is parsed", async () => {
  const tools = [{ name: "weather", input_schema: SCHEMA }];
  const stream = claude.messages.stream({ model: "any", max_tokens: 100, messages: [{ role: "user", content: "C" }], tools });
  const { content, stop_reason } = await stream.finalMessage();
  assert.deepEqual([content.at(-1).input, stop_reason], [ARGUMENTS, "tool_use"]);
});

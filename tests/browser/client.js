// The standard AG-UI client, which checks every stream, against two replicas: node client.js URL URL
import assert from "node:assert/strict";
import { HttpAgent } from "@ag-ui/client";

const urls = process.argv.slice(2).map((url) => `${url}/agent`);
const connect = (threadId) => new HttpAgent({ url: urls[0], threadId, headers: { "x-user": "node" } });
const write = (agent, content) => agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
const approve = (agent, payload = { approved: true }) =>
  agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload }));
const byId = (agent) => Object.fromEntries(agent.messages.map((message) => [message.id, message]));
console.warn = (...words) => assert.fail(words.join(" "));

// Hangs up after exactly `most` events, however they are grouped on the wire. `abortRun` would not do:
// on Node 20, a read never settles if its fetch is aborted once the whole response has arrived.
const hangingUp = (most) => async (url, init) => {
  const response = await fetch(url, init);
  async function* events(text = "") {
    for await (const chunk of response.body.pipeThrough(new TextDecoderStream())) {
      const whole = (text + chunk).split("\n\n");
      text = whole.pop();
      for (const event of whole) {
        if (most-- === 0) throw new DOMException("Hung up", "AbortError");
        yield Buffer.from(`${event}\n\n`);
      }
    }
  }
  return new Response(events(), response);
};

// Each request goes to the other replica.
async function run(agent, resume, most) {
  agent.url = urls[1 - urls.indexOf(agent.url)];
  agent.fetch = most ? hangingUp(most) : fetch;
  const events = [];
  const { result } = await agent.runAgent({ resume }, { onEvent: ({ event }) => void events.push(event) });
  return { result, of: (type) => events.filter((event) => event.type === type) };
}

const agent = connect("chat");
const words = "one two three four five six seven eight nine ten ".repeat(5).trim();
write(agent, words);
let ran = await run(agent);
assert.equal(ran.result, `You said ${words}`);
assert.equal(ran.of("TEXT_MESSAGE_CONTENT").map((event) => event.delta).join(""), ran.result);

write(agent, "refund a, b");
ran = await run(agent);
assert.equal(agent.pendingInterrupts.length, 2);
const children = new Map(ran.of("SUBAGENT_STARTED").map((event) => [event.subagentRunId, event]));
const caller = (id) => agent.messages.find((message) => message.toolCalls?.some((call) => call.id === id));
for (const interrupt of agent.pendingInterrupts) {
  const clerk = children.get(interrupt.subagentRunId), manager = children.get(clerk.parentSubagentRunId);
  assert.equal(caller(interrupt.toolCallId).subagentRunId, clerk.subagentRunId);
  assert.equal(caller(clerk.parentToolCallId).subagentRunId, manager.subagentRunId);
  assert.equal(caller(manager.parentToolCallId).subagentRunId, undefined);
}
ran = await run(agent, approve(agent, { approved: true, editedArgs: { amount: 5 } }));
assert.equal(ran.result, "Paid 5. Paid 5.");
assert.equal(ran.of("SUBAGENT_FINISHED").length, 4);

const value = Buffer.from("\x89PNG\r\n\x1a\n and the rest", "latin1").toString("base64");
write(agent, [{ type: "text", text: "Look" }, { type: "image", source: { type: "data", mimeType: "image/png", value }, metadata: { filename: "box.png" } }]);
assert.equal((await run(agent)).result, "I see box.png.");

const flaky = connect("flaky");
write(flaky, "refund c, d, e");
let tries = 0;
for (ran = {}; !ran.result; tries++) ran = await run(flaky, approve(flaky), 12 + 3 * tries);
assert.ok(tries > 2);
assert.equal(ran.result, "Paid 7. Paid 7. Paid 7.");

for (const each of [agent, flaky]) {
  const fresh = connect(each.threadId);
  await run(fresh);
  assert.deepEqual(byId(each), byId(fresh));
  assert.equal(each.messages.length, fresh.messages.length);
}
console.log("agreed");

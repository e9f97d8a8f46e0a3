// Reads counts from standard input. For each, takes that many steps and prints their seconds as a line of JSON.
// FILE initially holds the gradients, and the latest parameters afterwards.
// Usage: node node_step.mjs ADDRESS SESSION SHAPES FILE
import { readFileSync, writeFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { Client, createGuard } from "../../examples/node/optstep.js";

const [address, sessionId, shapes, file] = process.argv.slice(2);
const gradients = JSON.parse(shapes).map((shape, i) => ({ name: `${i}`, dtype: "DTYPE_FLOAT32", shape }));
const bytes = readFileSync(file);
const client = new Client(address);
let { session: latestState } = await client.call("getSession", { sessionId });

for await (const count of createInterface({ input: process.stdin })) {
  const times = [];
  let reply;
  while (times.length < Number(count)) {
    const start = performance.now();
    reply = await client.exchange("step", { sessionId, guard: createGuard(latestState), gradients }, bytes);
    times.push((performance.now() - start) / 1000);
    latestState = reply.outcome;
  }
  writeFileSync(file, new Uint8Array(reply.buffer));
  console.log(JSON.stringify(times));
}
client.close();

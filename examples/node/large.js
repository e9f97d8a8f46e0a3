// Steps a 16 MiB tensor on the stream, which exceeds gRPC's default message size limit of 4 MiB.
// Usage: node large.js [ADDRESS]
import { randomUUID } from "node:crypto";
import { Client, createGuard } from "./optstep.js";

const table = { name: "table", dtype: "DTYPE_FLOAT32", shape: [4096, 1024] };
const initial = Float32Array.from({ length: 4096 * 1024 }, (_, i) => i);
const gradient = initial.map((value) => value % 7);

const client = new Client(process.argv[2]);
const sessionId = `node-${randomUUID()}`;
const { session } = await client.exchange(
  "createSession",
  { sessionId, stepId: randomUUID(), parameters: [table], rule: { sgd: { lr: 0.5 } }, settings: { ttl: 3600 } },
  initial,
);
const reply = await client.exchange("step", { sessionId, guard: createGuard(session), gradients: [table] }, gradient);

const updated = new Float32Array(reply.buffer);
const correctCount = updated.filter((value, i) => value === initial[i] - 0.5 * gradient[i]).length;
console.log(JSON.stringify({ sessionId, version: reply.outcome.version, shape: reply.parameters[0].shape, correctCount }));
client.close();

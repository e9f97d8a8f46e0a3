// Fits a cubic to sin(x) in a session. The result is the same if the server is killed and restarted during training.
// Usage: node train.js [ADDRESS]
import { randomUUID } from "node:crypto";
import { Client, createGuard } from "./optstep.js";

const xs = Array.from({ length: 41 }, (_, i) => i / 20 - 1);

function computeLossAndGradient(w) {
  const errors = xs.map((x) => w.reduce((sum, weight, power) => sum + weight * x ** power, 0) - Math.sin(x));
  const mean = (term) => errors.reduce((sum, error, i) => sum + term(error, xs[i]), 0) / xs.length;
  return [mean((error) => error ** 2), w.map((_, power) => mean((error, x) => 2 * error * x ** power))];
}

const client = new Client(process.argv[2]);
const sessionId = `node-${randomUUID()}`;
let w = [0, 0, 0, 0];
let { session: latestState } = await client.call("createSession", {
  sessionId,
  stepId: randomUUID(),
  parameters: [{ name: "w", values: w }],
  rule: { momentum: { lr: 0.05, momentum: 0.9 } },
  settings: { ttl: 3600 },
});

for (let step = 1; step <= 400; step++) {
  const [loss, values] = computeLossAndGradient(w);
  const gradients = [{ name: "w", values }];
  const reply = await client.call("step", { sessionId, guard: createGuard(latestState), gradients });
  [w, latestState] = [reply.parameters[0].values, reply.outcome];
  console.log(`step ${step}: loss ${loss.toExponential(3)}${latestState.repeated ? " (a retry, not applied again)" : ""}`);
}

console.log(JSON.stringify({ sessionId, version: latestState.version, w }));
client.close();

// An optstep client that depends only on proto/. docs/wire.md specifies the protocol.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const PROTO = fileURLToPath(new URL("../../proto", import.meta.url));
const api = loadSync("optstep/v1/optimizer.proto", { includeDirs: [PROTO], longs: Number, enums: String, oneofs: true });
const { OptimizerService } = grpc.loadPackageDefinition(api).optstep.v1;

const TIMEOUT_MS = 60_000;
const CHUNK_BYTES = 1 << 20;
// A connection failure can also produce these codes, but without an ErrorInfo from the server.
const CONNECTION_ERROR_CODES = [grpc.status.CANCELLED, grpc.status.INTERNAL, grpc.status.UNKNOWN];

/** The serialized status, if it has an ErrorInfo whose field 2, the domain, is "optstep". */
const getServerStatus = (error) => error.metadata?.get("grpc-status-details-bin").find((s) => s.includes("\x12\x07optstep"));
const isRetryable = (error) =>
  error.code === grpc.status.UNAVAILABLE || (CONNECTION_ERROR_CODES.includes(error.code) && !getServerStatus(error));

/** Makes one mutation idempotent. `latestState` is the Session or Outcome of the last reply. */
export function createGuard(latestState) {
  return { stepId: randomUUID(), incarnation: latestState.incarnation, seenVersion: latestState.version };
}

/** Retries transient failures until the deadline. An error's `mayHaveApplied` is false if no attempt changed anything. */
async function retry(attempt) {
  const deadline = Date.now() + TIMEOUT_MS;
  let mayHaveApplied = false;
  for (let backoffMs = 20; ; backoffMs = Math.min(2 * backoffMs, 1000)) {
    try {
      return await attempt({ deadline });
    } catch (error) {
      mayHaveApplied ||= getServerStatus(error)?.includes("may_have_applied") ?? true;
      if (!isRetryable(error) || Date.now() + backoffMs > deadline) throw Object.assign(error, { mayHaveApplied });
    }
    await sleep(backoffMs);
  }
}

function* generateMessages(method, request, array) {
  yield { [method]: request };
  const bytes = Buffer.from(array.buffer, array.byteOffset, array.byteLength);
  for (let offset = 0; offset < bytes.length; offset += CHUNK_BYTES) {
    yield { chunk: bytes.subarray(offset, offset + CHUNK_BYTES) };
  }
}

/** Typed arrays need a dedicated, aligned ArrayBuffer, which Buffer.concat does not guarantee. */
function concatChunks(chunks) {
  const bytes = Buffer.allocUnsafeSlow(chunks.reduce((total, chunk) => total + chunk.length, 0));
  chunks.reduce((offset, chunk) => offset + chunk.copy(bytes, offset), 0);
  return bytes.buffer;
}

export class Client {
  constructor(address = "127.0.0.1:50051") {
    this.stub = new OptimizerService(address, grpc.credentials.createInsecure(), {
      "grpc.enable_http_proxy": 0,
      "grpc.max_receive_message_length": -1, // By default a reply over 4 MiB is refused, after its step has applied.
      // The default flow-control window allows only 64 KiB of a reply in flight.
      "grpc-node.flow_control_window": 8 * CHUNK_BYTES,
      "grpc.initial_reconnect_backoff_ms": 100,
      "grpc.max_reconnect_backoff_ms": 1000,
    });
  }

  /** A unary call, such as call("step", {...}). */
  call(method, request) {
    return retry((options) => promisify(this.stub[method]).call(this.stub, request, options));
  }

  /** A streaming call. `array` holds the request's tensor elements, and the result's `buffer` the reply's. */
  exchange(method, request, array = new Uint8Array()) {
    return retry(async (options) => {
      const stream = this.stub.exchange(options);
      for (const message of generateMessages(method, request, array)) stream.write(message);
      stream.end();
      let tensors, reply;
      const chunks = [];
      for await (const message of stream) {
        tensors ??= message.tensors;
        if (message.chunk) chunks.push(message.chunk);
        if (message.done) reply = message[message.done];
      }
      if (!reply) throw Object.assign(new Error("the stream ended with no reply"), { code: grpc.status.UNAVAILABLE });
      return { ...reply, ...tensors, buffer: concatChunks(chunks) };
    });
  }

  close() {
    this.stub.close();
  }
}

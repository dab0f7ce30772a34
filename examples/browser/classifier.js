// Loads the exported model into onnxruntime-web, on the best back end that works.

import { SIDE } from "./pixels.js";

const RUNTIME = "./onnxruntime/ort.webgpu.min.mjs";

// Seconds to wait for an answer. WebGPU gets fewer, since there is another way to run.
const PATIENCE = 20;
const WEBGPU_PATIENCE = 10;

/** The promise's result, or an error if that takes too long. */
function inTime(promise, seconds = PATIENCE) {
  return new Promise((resolve, reject) => {
    const stalled = new DOMException(`It stalled for ${seconds} seconds.`, "TimeoutError");
    const timer = setTimeout(() => reject(stalled), 1000 * seconds);
    promise.finally(() => clearTimeout(timer)).then(resolve, reject);
  });
}

/** A function from 64 pixels to 10 logits, which has run once, so it is known to work. */
async function start(runtime, binary, model, provider) {
  const ort = await import(runtime);
  ort.env.wasm.wasmBinary = binary;
  const session = await ort.InferenceSession.create(model, {
    executionProviders: [provider],
    logSeverityLevel: 3,
  });
  let last = Promise.resolve();

  async function run(pixels) {
    const input = new ort.Tensor("float32", pixels, [1, SIDE, SIDE, 1]);
    const { output } = await session.run({ input });
    return output.getData(); // a promise: the page never blocks on the GPU
  }

  // A session takes one run at a time.
  const logits = (pixels) => (last = last.catch(() => {}).then(() => inTime(run(pixels))));
  await logits(new Float32Array(SIDE * SIDE));
  return logits;
}

/** As `start`, but null if the browser has no WebGPU. */
async function startWebGPU(binary, model) {
  // `navigator.gpu` can exist with no adapter behind it.
  return (await navigator.gpu?.requestAdapter()) ? start(RUNTIME, binary, model, "webgpu") : null;
}

/**
 * Resolves, once the back end is ready, to `{ backend, note, logits }`.
 *
 * It takes the bytes of the runtime's .wasm file and of the model. The runtime could fetch them,
 * but then a slow download would count against WebGPU.
 */
export async function loadClassifier(binary, model) {
  let runtime = RUNTIME;
  let note = "This browser offers no WebGPU.";
  try {
    const logits = await inTime(startWebGPU(binary, model), WEBGPU_PATIENCE);
    if (logits) return { backend: "WebGPU", note: "", logits };
  } catch (error) {
    console.warn("WebGPU:", error);
    note = error.name === "TimeoutError" ? "WebGPU took too long." : "WebGPU failed to start.";
    // The runtime may be stuck in that attempt. Another URL gives another copy of it.
    runtime += "#fallback";
  }
  const logits = await inTime(start(runtime, binary, model, "wasm"));
  return { backend: "WebAssembly", note, logits };
}

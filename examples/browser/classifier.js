// Loads the exported model into onnxruntime-web, on the best back end that works.

import { SIDE } from "./pixels.js";

const MODEL = new URL("digits.onnx", import.meta.url);
const RUNTIME = new URL("onnxruntime/ort.webgpu.min.mjs", import.meta.url);
const LOADER = new URL("ort-wasm-simd-threaded.asyncify.mjs", RUNTIME);
const BINARY = new URL("ort-wasm-simd-threaded.asyncify.wasm", RUNTIME);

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

/** The promise's result, or an error that says what went wrong, with the details as its cause. */
const explained = (what, promise) =>
  promise.catch((cause) => Promise.reject(new Error(what, { cause })));

const runtimePart = (promise) => explained("The ONNX runtime could not be loaded.", promise);

/** A file's bytes. The time limit is for each piece, so a slow connection still gets there. */
async function download(url) {
  // Without "no-cache", a retry could be given the same damaged copy.
  const response = await inTime(fetch(url, { cache: "no-cache" }));
  if (!response.ok) throw new Error(`The server answered ${response.status} for ${url.pathname}.`);
  const reader = response.body.getReader();
  const pieces = [];
  while (true) {
    const { done, value } = await inTime(reader.read());
    if (done) return new Uint8Array(await new Blob(pieces).arrayBuffer());
    pieces.push(value);
  }
}

/** A function from 64 pixels to 10 logits, which has run once, so it is known to work. */
async function start(ort, binary, model, provider) {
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
async function startWebGPU(ort, binary, model) {
  // `navigator.gpu` can exist with no adapter behind it.
  return (await navigator.gpu?.requestAdapter()) ? start(ort, binary, model, "webgpu") : null;
}

/** Resolves, once the back end is ready, to `{ backend, note, logits }`. */
export async function loadClassifier() {
  // The runtime would fetch its own parts, but then a slow download would count against WebGPU.
  let [model, binary, ort] = await Promise.all([
    explained("The model could not be downloaded.", download(MODEL)),
    runtimePart(download(BINARY)),
    runtimePart(inTime(import(RUNTIME))),
    runtimePart(inTime(import(LOADER))),
  ]);
  let note = "This browser offers no WebGPU.";
  try {
    const logits = await inTime(startWebGPU(ort, binary, model), WEBGPU_PATIENCE);
    if (logits) return { backend: "WebGPU", note: "", logits };
  } catch (error) {
    console.warn("WebGPU:", error);
    note = error.name === "TimeoutError" ? "WebGPU took too long." : "WebGPU failed to start.";
    // The runtime may be stuck in that attempt. Another URL gives another copy of it.
    ort = await runtimePart(inTime(import(`${RUNTIME}?fallback`)));
  }
  const started = inTime(start(ort, binary, model, "wasm"));
  const logits = await explained("The model could not be started.", started);
  return { backend: "WebAssembly", note, logits };
}

// Loads the exported model into onnxruntime-web, on the best back end that works.

import { SIDE } from "./pixels.js";

const RUNTIME = new URL("onnxruntime/ort.webgpu.min.mjs", import.meta.url);
const MODEL = new URL("digits.onnx", import.meta.url);

async function explained(what, promise) {
  try {
    return await promise;
  } catch (error) {
    throw new Error(`${what}: ${error.message ?? error}`, { cause: error });
  }
}

async function download(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`the server answered ${response.status} for ${url.pathname}`);
  return new Uint8Array(await response.arrayBuffer());
}

/** A function from 64 pixels to 10 logits, which has run once, so it is known to work. */
async function start(ort, model, provider) {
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
  const logits = (pixels) => (last = last.catch(() => {}).then(() => run(pixels)));
  await logits(new Float32Array(SIDE * SIDE));
  return logits;
}

/** Resolves, once the back end is ready, to `{ backend, note, logits }`. */
export async function loadClassifier() {
  const [ort, model] = await Promise.all([
    explained("onnxruntime-web could not be loaded", import(RUNTIME)),
    explained("The model could not be downloaded", download(MODEL)),
  ]);
  let note = "This browser offers no WebGPU.";
  try {
    // `navigator.gpu` can exist with no adapter behind it.
    if (await navigator.gpu?.requestAdapter()) {
      return { backend: "WebGPU", note: "", logits: await start(ort, model, "webgpu") };
    }
  } catch (error) {
    note = `WebGPU failed to start: ${error.message ?? error}`;
  }
  const logits = await explained("The model could not be started", start(ort, model, "wasm"));
  return { backend: "WebAssembly", note, logits };
}

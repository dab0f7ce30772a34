// The page: collects strokes, and shows what the model makes of them.
// index.html defines `showState`, and calls `main`.

import { loadClassifier } from "./classifier.js";
import { SIDE, toPixels } from "./pixels.js";

const [pad, ink, seen, digit, chances, clear] = "pad ink seen digit chances clear"
  .split(" ")
  .map((id) => document.getElementById(id));
const PAD = pad.viewBox.baseVal.width;
const PEN = Number(ink.getAttribute("stroke-width"));

// A stroke is a list of lines, `[from, to]`. The pad and the model are both given `lines()`.
const strokes = new Set();
const lines = () => [...strokes].flat();

for (let label = 0; label < 10; label++) {
  const row = `<li>${label}<span class="bar"></span><span class="share"></span></li>`;
  chances.insertAdjacentHTML("beforeend", row);
}

function softmax(logits) {
  const top = Math.max(...logits);
  const weights = Array.from(logits, (logit) => Math.exp(logit - top));
  const total = weights.reduce((a, b) => a + b);
  return weights.map((weight) => weight / total);
}

/** Shows the model's input and its answer. With no logits, there is no answer. */
function show(pixels, logits) {
  const image = new ImageData(SIDE, SIDE);
  pixels.forEach((share, index) => (image.data[4 * index + 3] = 255 * share));
  seen.getContext("2d").putImageData(image, 0, 0);
  const shares = logits ? softmax(logits) : [];
  digit.value = logits ? shares.indexOf(Math.max(...shares)) : "–";
  [...chances.children].forEach((row, label) => {
    const percent = `${Math.round(100 * (shares[label] ?? 0))}%`;
    row.style.setProperty("--share", percent);
    row.lastChild.textContent = logits ? percent : "";
  });
}

/** A function that draws the ink and has it read. Changes made during a run share the next one. */
function refresher(classifier) {
  let stale = false;
  return async () => {
    ink.setAttribute("d", lines().map(([from, to]) => `M${from}L${to}`).join(""));
    stale = true;
    if (digit.ariaBusy === "true") return;
    digit.ariaBusy = "true";
    try {
      while (stale) {
        await new Promise(requestAnimationFrame);
        stale = false;
        const pixels = toPixels(lines());
        show(pixels, lines().length ? await classifier.logits(pixels) : null);
      }
    } catch (error) {
      showState("failed", "The model stopped working.", error);
    } finally {
      digit.ariaBusy = "false";
    }
  };
}

/** Where the pointer is, in the pad's own units. */
function position(event) {
  const box = pad.getBoundingClientRect();
  return [event.clientX - box.x, event.clientY - box.y].map((at) => (at * PAD) / box.width);
}

/** The part of a line that is on the pad, or null. */
function clipped(from, to) {
  let [first, last] = [0, 1]; // as shares of the line
  for (const axis of [0, 1]) {
    const step = to[axis] - from[axis] || 1e-9;
    const crossings = [0, PAD].map((edge) => (edge - from[axis]) / step);
    first = Math.max(first, Math.min(...crossings));
    last = Math.min(last, Math.max(...crossings));
  }
  const at = (share) => from.map((start, axis) => start + share * (to[axis] - start));
  return first <= last ? [at(first), at(last)] : null;
}

function isDot(stroke) {
  const points = stroke.flat();
  return points.every(([x, y]) => Math.hypot(x - points[0][0], y - points[0][1]) < PEN);
}

function acceptInput(refresh) {
  const fingers = new Map(); // each finger on the pad has a stroke of its own

  function move(event) {
    const finger = fingers.get(event.pointerId);
    if (!finger) return;
    if (!(event.buttons & 1)) return lift(event); // a release can go unreported
    const point = position(event);
    const line = clipped(finger.point, point);
    if (line) finger.stroke.push(line);
    finger.point = point;
    refresh();
  }

  function lift(event) {
    const finger = fingers.get(event.pointerId);
    if (!finger) return;
    fingers.delete(event.pointerId);
    // No digit has a dot, and a stray one would squeeze the digit into a corner of the frame.
    if (isDot(finger.stroke)) strokes.delete(finger.stroke);
    refresh();
  }

  pad.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    pad.setPointerCapture(event.pointerId);
    const stroke = [];
    strokes.add(stroke);
    fingers.set(event.pointerId, { stroke, point: position(event) });
    move(event);
  });
  pad.addEventListener("pointermove", move);
  pad.addEventListener("pointerup", lift);
  pad.addEventListener("pointercancel", lift);
  // Even with `touch-action: none`, Chromium takes a fast stroke for a fling, and spends the next
  // tap on stopping it.
  pad.addEventListener("touchstart", (event) => event.preventDefault(), { passive: false });
  clear.addEventListener("click", () => {
    strokes.clear();
    fingers.clear();
    refresh();
  });
  clear.disabled = false;
}

/** Starts the page, given each file's bytes by name. */
export async function main(files) {
  const binary = files["onnxruntime/ort-wasm-simd-threaded.asyncify.wasm"];
  try {
    const classifier = await loadClassifier(binary, files["digits.onnx"]);
    acceptInput(refresher(classifier));
    showState("ready", `Running on ${classifier.backend}. ${classifier.note}`.trim());
  } catch (error) {
    showState("failed", "The ONNX runtime could not start the model.", error);
  }
}

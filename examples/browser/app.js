// The page: collects strokes, and shows what the model makes of them.

import { loadClassifier } from "./classifier.js";
import { SIDE, toPixels } from "./pixels.js";

const [pad, seen, digit, chances, status, clear] = "pad seen digit chances status clear"
  .split(" ")
  .map((id) => document.getElementById(id));
const pen = Object.assign(pad.getContext("2d"), { lineWidth: 36, lineCap: "round" });
const strokes = [];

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
  pixels.forEach((ink, index) => (image.data[4 * index + 3] = 255 * ink));
  seen.getContext("2d").putImageData(image, 0, 0);
  const shares = logits ? softmax(logits) : [];
  digit.value = logits ? shares.indexOf(Math.max(...shares)) : "–";
  [...chances.children].forEach((row, label) => {
    const percent = `${Math.round(100 * (shares[label] ?? 0))}%`;
    row.style.setProperty("--share", percent);
    row.lastChild.textContent = logits ? percent : "";
  });
}

/** A function that asks for a new answer. Changes made during a run share the next one. */
function refresher(classifier) {
  let stale = false;
  return async () => {
    stale = true;
    if (digit.ariaBusy === "true") return;
    digit.ariaBusy = "true";
    try {
      while (stale) {
        await new Promise(requestAnimationFrame);
        stale = false;
        const pixels = toPixels(strokes);
        show(pixels, strokes.length ? await classifier.logits(pixels) : null);
      }
    } catch (error) {
      showFailure("The model stopped working.", error);
    } finally {
      digit.ariaBusy = "false";
    }
  };
}

function acceptInput(refresh) {
  const drawing = new Map(); // each finger on the pad has a stroke of its own

  function extend(event) {
    const stroke = drawing.get(event.pointerId);
    if (!stroke) return;
    const box = pad.getBoundingClientRect();
    const point = [event.clientX - box.x, event.clientY - box.y].map(
      (at) => (at * pad.width) / box.width,
    );
    pen.beginPath();
    pen.moveTo(...(stroke.at(-1) ?? point));
    pen.lineTo(...point);
    pen.stroke();
    stroke.push(point);
    refresh();
  }

  pad.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    pad.setPointerCapture(event.pointerId);
    strokes.push([]);
    drawing.set(event.pointerId, strokes.at(-1));
    extend(event);
  });
  pad.addEventListener("pointermove", extend);
  // Even with `touch-action: none`, Chromium takes a fast stroke for a fling, and spends the next
  // tap on stopping it.
  pad.addEventListener("touchstart", (event) => event.preventDefault(), { passive: false });
  for (const name of ["pointerup", "pointercancel"]) {
    pad.addEventListener(name, (event) => drawing.delete(event.pointerId));
  }
  clear.addEventListener("click", () => {
    strokes.length = 0;
    drawing.clear();
    pen.clearRect(0, 0, pad.width, pad.height);
    refresh();
  });
  clear.disabled = false;
}

loadClassifier().then(
  (classifier) => {
    acceptInput(refresher(classifier));
    status.textContent = `Running on ${classifier.backend}. ${classifier.note}`.trim();
    document.body.dataset.state = "ready";
  },
  (error) => showFailure(error.message, error.cause),
);

// Turns pen strokes into an image like those that the model was trained on.
//
// Those digits fill the height of a 32x32 bitmap, are narrower than they are tall, and have thick
// strokes. Each of their 8x8 pixels is the share of ink in a 4x4 block. Shrinking the canvas would
// give something else, so the strokes are fitted to that frame and drawn again.

export const SIDE = 8;
const BLOCK = 4;
const FINE = SIDE * BLOCK;

// Lengths are in cells of the bitmap.
const HEIGHT = 28; // of the pen's path, which leaves room for its thickness
const SPREAD = 5; // the standard deviation of a training digit's ink, from side to side
const NARROW = 2.5; // with less spread than this a digit is a 1, which must not be widened
const MOST_STRETCH = 1.6;
const INK = 0.31; // the training images' mean, so a short path gets a thicker pen
const [THINNEST, THICKEST] = [2, 5]; // the pen's radius

const mean = (values) => values.reduce((total, value) => total + value, 0) / values.length;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function extent(values) {
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  return { middle: (low + high) / 2, size: high - low };
}

const moved = (strokes, move) => strokes.map((stroke) => stroke.map(move));

/** For each cell of the bitmap, how far it is from the nearest stroke. */
function distances(strokes) {
  const nearest = new Float32Array(FINE * FINE).fill(Infinity);
  for (const stroke of strokes) {
    stroke.forEach(([x, y], index) => {
      const [nextX, nextY] = stroke[index + 1] ?? [x, y];
      const [dx, dy] = [nextX - x, nextY - y];
      for (let cell = 0; cell < nearest.length; cell++) {
        const toX = (cell % FINE) + 0.5 - x;
        const toY = Math.floor(cell / FINE) + 0.5 - y;
        const along = clamp((toX * dx + toY * dy) / (dx * dx + dy * dy || 1), 0, 1);
        const distance = Math.sqrt((toX - along * dx) ** 2 + (toY - along * dy) ** 2);
        nearest[cell] = Math.min(nearest[cell], distance);
      }
    });
  }
  return nearest;
}

/** The strokes, moved and scaled to lie inside the bitmap and, unless flat, to span its height. */
function framed(strokes) {
  const [across, down] = [0, 1].map((axis) => extent(strokes.flat().map((point) => point[axis])));
  const tall = HEIGHT / Math.max(down.size, across.size / 2, 1e-6);
  const wide = Math.min(tall, HEIGHT / across.size);
  return moved(strokes, ([x, y]) => [
    FINE / 2 + (x - across.middle) * wide,
    FINE / 2 + (y - down.middle) * tall,
  ]);
}

/** Framed strokes, with their ink upright, centred, and as wide as a training digit's. */
function straightened(strokes) {
  const near = distances(strokes);
  const cells = [...near.keys()].filter((cell) => near[cell] < THINNEST);
  const xs = cells.map((cell) => (cell % FINE) + 0.5);
  const ys = cells.map((cell) => Math.floor(cell / FINE) + 0.5);
  const [midX, midY] = [mean(xs), mean(ys)];
  const moment = (f) => mean(xs.map((x, index) => f(x - midX, ys[index] - midY)));
  const lean = moment((x, y) => x * y) / moment((_, y) => y * y);
  const spread = Math.sqrt(moment((x, y) => (x - lean * y) ** 2));
  const stretch = Math.min(SPREAD / spread, spread < NARROW ? 1 : MOST_STRETCH);
  return moved(strokes, ([x, y]) => [FINE / 2 + (x - midX - lean * (y - midY)) * stretch, y]);
}

/** 64 values from 0 to 1, row by row, for strokes that are lists of `[x, y]` at any scale. */
export function toPixels(strokes) {
  const pixels = new Float32Array(SIDE * SIDE);
  if (!strokes.flat().length) return pixels;
  const near = distances(straightened(framed(strokes)));
  const radius = clamp(near.slice().sort()[Math.round(INK * near.length)], THINNEST, THICKEST);
  near.forEach((distance, cell) => {
    const [row, column] = [Math.floor(cell / FINE / BLOCK), Math.floor((cell % FINE) / BLOCK)];
    pixels[row * SIDE + column] += clamp(radius + 0.5 - distance, 0, 1) / BLOCK ** 2;
  });
  return pixels.map((share) => Math.min(share, 1));
}

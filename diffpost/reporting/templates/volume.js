// The slices of the report, decoded on demand. A position counts the slices of the report; a voxel is [position, row, column].

const config = JSON.parse(document.getElementById("config").textContent);
const documentParsed = new Promise((resolve) => {
  if (document.readyState === "loading") document.addEventListener("DOMContentLoaded", resolve);
  else resolve();
});

/** Enough for three layers of every slice, and the other layers of a few. */
const MAX_CACHED_IMAGES = 3 * config.shape[0] + 40;
const imageCache = new Map();
const maskCache = new Map();

const clamp = (value, lower, upper) => Math.min(Math.max(value, lower), upper);

async function readSlice(position) {
  if (position !== config.initialPosition) await documentParsed;
  return JSON.parse(document.getElementById(`slice-${position * config.strides[0]}`).textContent);
}

/** Return a stored layer of one slice, or undefined if the slice lacks it. The least recently used image is evicted. */
function loadStoredImage(position, name) {
  const key = `${position} ${name}`;
  const image = imageCache.get(key) ?? readSlice(position).then(({ layers }) => layers[name] && decodeImage(layers[name]));
  imageCache.delete(key);
  imageCache.set(key, image);
  if (imageCache.size > MAX_CACHED_IMAGES) imageCache.delete(imageCache.keys().next().value);
  return image;
}

/** Return a layer of one slice in HU: "input", "mean", "removed", "std", "sample0", ..., "lower" or "upper". */
async function loadImage(position, layer) {
  if (layer === "mean" || layer === "std") return loadStoredImage(position, layer);
  if (layer === "removed") return loadStoredImage(position, "input");
  const [mean, difference] = await Promise.all([loadStoredImage(position, "mean"), loadStoredImage(position, layer)]);
  return {
    get: (row, column) => mean.get(row, column) + difference.get(row, column),
    rmsError: Math.hypot(mean.rmsError, difference.rmsError),
  };
}

function loadMasks(position) {
  if (!maskCache.has(position)) {
    maskCache.set(position, readSlice(position).then(({ masks }) => (masks ? decodeMasks(masks, config.shape[2]) : new Map())));
  }
  return maskCache.get(position);
}

/** Return the lower and upper bound of the interval at a voxel. */
async function readInterval([position, row, column]) {
  const readLayers = (...layers) => Promise.all(layers.map(async (layer) => (await loadImage(position, layer)).get(row, column)));
  const factors = await loadStoredImage(position, "intervalFactor");
  if (!factors) return readLayers("lower", "upper");
  const [mean, std] = await readLayers("mean", "std");
  const halfWidth = Math.max(std, 0) * factors.get(...[row, column].map((index) => Math.floor(index / config.intervalFactorStride)));
  return [mean - halfWidth, mean + halfWidth];
}

const stacks = config.stacks.map(([start, stop, planes]) => ({ start, stop, planes }));

function findStack(position) {
  return stacks.find((stack) => position < stack.stop);
}

/**
 * One plane of a stack through a voxel. Its lines run along `axes[0]` and its pixels along `axes[1]`, from the indices `origin`.
 * Lines that are not yet loaded hold NaN.
 */
class Section {
  constructor(stack, plane, voxel, layer) {
    Object.assign(this, { stack, plane, layer, index: voxel[plane.normal_axis] });
    this.axes = [0, 1, 2].filter((axis) => axis !== plane.normal_axis);
    this.isReformat = plane.normal_axis > 0;
    this.origin = [this.isReformat ? stack.start : 0, 0];
    this.shape = this.axes.map((axis) => (axis ? config.shape[axis] : stack.stop - stack.start));
  }

  equals(other) {
    return other?.plane === this.plane && other.index === this.index && other.layer === this.layer;
  }

  /** Fill `values` and `outlines`, and yield after each slice. */
  async *load() {
    const { index, layer, stack } = this;
    const [height, width] = this.shape;
    const values = (this.values = new Float32Array(height * width).fill(NaN));
    const masks = [];
    for (const position of this.isReformat ? Array.from({ length: height }, (_, line) => stack.start + line) : [index]) {
      const image = await loadImage(position, layer);
      const start = (position - stack.start) * width;
      if (this.plane.normal_axis === 1) for (let i = 0; i < width; i++) values[start + i] = image.get(index, i);
      else if (this.plane.normal_axis === 2) for (let i = 0; i < width; i++) values[start + i] = image.get(i, index);
      else for (let row = 0; row < height; row++) for (let i = 0; i < width; i++) values[row * width + i] = image.get(row, i);
      if (regionColours.size) masks.push(await loadMasks(position));
      yield;
    }
    this.outlines = traceOutlines(masks, this.plane.normal_axis, index);
    this.isLoaded = true;
  }
}

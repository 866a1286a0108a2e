// Decoders for reporting/codec.py. A decoded image has `get(row, column)` and `rmsError`.

/** Return the byte planes that `pack_integers` compressed. */
async function inflatePlanes(base64) {
  const text = atob(base64);
  const compressed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) compressed[i] = text.charCodeAt(i);
  const { readable, writable } = new DecompressionStream("deflate");
  const writer = writable.getWriter();
  writer.write(compressed);
  writer.close();
  const chunks = [];
  for (let reader = readable.getReader(), chunk; (chunk = (await reader.read()).value); ) chunks.push(chunk);
  const planes = new Uint8Array(chunks.reduce((length, chunk) => length + chunk.length, 0));
  let offset = 0;
  for (const chunk of chunks) {
    planes.set(chunk, offset);
    offset += chunk.length;
  }
  return planes;
}

/** Return integer `index` of the `count` in `planes`. */
function readInteger(planes, count, index) {
  let unsigned = 0;
  for (let shift = 0; index < planes.length; index += count, shift += 8) unsigned |= planes[index] << shift;
  return (unsigned >>> 1) ^ -(unsigned & 1);
}

function readIntegers(planes, count) {
  const values = new Int32Array(count);
  for (let i = 0; i < count; i++) values[i] = readInteger(planes, count, i);
  return values;
}

class LosslessImage {
  rmsError = 0;

  constructor(values, step, width, isPredicted) {
    Object.assign(this, { values, step, width });
    if (!isPredicted) return;
    for (let start = 0; start < values.length; start += width) {
      for (let i = start + 1; i < start + width; i++) values[i] += values[i - 1];
    }
    for (let i = width; i < values.length; i++) values[i] += values[i - width];
  }

  get(row, column) {
    return this.values[row * this.width + column] * this.step;
  }
}

const COSINES = Float64Array.from({ length: 64 }, (_, i) => {
  const [frequency, position] = [i >> 3, i & 7];
  return Math.cos((Math.PI * frequency * (position + 0.5)) / 8) * Math.sqrt(frequency ? 2 / 8 : 1 / 8);
});
const blockBuffer = new Float64Array(64);

/** An image of 8 x 8 cosine blocks. It keeps one row or column of blocks inverted, which is all that a reformat needs. */
class CosineImage {
  constructor(planes, step, blockRowCount, blockColumnCount) {
    const slotCount = Math.max(blockRowCount, blockColumnCount);
    Object.assign(this, { planes, step, blockColumnCount, slotCount, blockCount: blockRowCount * blockColumnCount });
    this.rmsError = step / Math.sqrt(12);
    this.slotBlocks = new Int32Array(slotCount).fill(-1);
    this.pixels = new Float32Array(64 * slotCount);
  }

  invertBlock(block, slot) {
    const { planes, blockCount, pixels, step } = this;
    blockBuffer.fill(0);
    let rowCount = 0;
    for (let i = 0; i < 64; i++) {
      const coefficient = readInteger(planes, 64 * blockCount, i * blockCount + block);
      if (!coefficient) continue;
      rowCount = (i >> 3) + 1;
      for (let x = 0; x < 8; x++) blockBuffer[(i & 56) + x] += coefficient * COSINES[8 * (i & 7) + x];
    }
    for (let i = 0; i < 64; i++) {
      let sum = 0;
      for (let k = 0; k < rowCount; k++) sum += blockBuffer[8 * k + (i & 7)] * COSINES[8 * k + (i >> 3)];
      pixels[64 * slot + i] = sum * step;
    }
    this.slotBlocks[slot] = block;
  }

  get(row, column) {
    const block = (row >> 3) * this.blockColumnCount + (column >> 3);
    const slot = ((row >> 3) + (column >> 3)) % this.slotCount;
    if (this.slotBlocks[slot] !== block) this.invertBlock(block, slot);
    return this.pixels[64 * slot + 8 * (row & 7) + (column & 7)];
  }
}

/** Return the image of an `EncodedImage`. */
async function decodeImage([method, step, [height, width], data]) {
  const planes = await inflatePlanes(data);
  if (method === "cosine") return new CosineImage(planes, step, Math.ceil(height / 8), Math.ceil(width / 8));
  return new LosslessImage(readIntegers(planes, height * width), step, width, method === "predictive");
}

/** Return the runs of each label of an `EncodedMasks`, as a Map to a flat array of (row, start, stop). */
async function decodeMasks({ labels, counts, data }, width) {
  const differences = readIntegers(await inflatePlanes(data), counts.reduce((sum, count) => sum + count, 0));
  const masks = new Map();
  let [i, position] = [0, 0];
  labels.forEach((label, number) => {
    const runs = new Int32Array(1.5 * counts[number]);
    for (let k = 0; k < runs.length; k += 3) {
      position += differences[i++];
      runs[k] = Math.floor(position / (width + 1));
      runs[k + 1] = position % (width + 1);
      position += differences[i++];
      runs[k + 2] = position % (width + 1);
    }
    masks.set(label, runs);
  });
  return masks;
}

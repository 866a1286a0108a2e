// The outlines of regions, along the edges of their voxels.

const GOLDEN_ANGLE_DEGREES = 137.5;
const regionRows = [...document.querySelectorAll("#regions [data-label]")];
const regionColours = new Map(
  regionRows.map((row, number) => [Number(row.dataset.label), `hsl(${20 + number * GOLDEN_ANGLE_DEGREES} 95% 60%)`]),
);

/** Return, for each label and each line of a section, the sorted pixel indices at which the mask starts or stops. */
function findBoundaries(sliceMasks, normalAxis, index) {
  const boundaries = new Map();
  const addRun = (label, line, start, stop) => {
    if (!boundaries.has(label)) boundaries.set(label, []);
    const positions = (boundaries.get(label)[line] ??= []);
    if (positions.at(-1) === start) positions[positions.length - 1] = stop;
    else positions.push(start, stop);
  };
  sliceMasks.forEach((masks, line) => {
    for (const [label, runs] of masks) {
      for (let i = 0; i < runs.length; i += 3) {
        const row = runs[i], start = runs[i + 1], stop = runs[i + 2];
        if (normalAxis === 0) addRun(label, row, start, stop);
        else if (normalAxis === 1 && row === index) addRun(label, line, start, stop);
        else if (normalAxis === 2 && start <= index && index < stop) addRun(label, line, row, row + 1);
      }
    }
  });
  return boundaries;
}

/** Return a Map from each label in a section to its outline, with x along the lines and y across them. */
function traceOutlines(sliceMasks, normalAxis, index) {
  const outlines = new Map();
  for (const [label, lines] of findBoundaries(sliceMasks, normalAxis, index)) {
    const path = new Path2D();
    for (let y = 0; y <= lines.length; y++) {
      for (const x of lines[y] ?? []) {
        path.moveTo(x, y);
        path.lineTo(x, y + 1);
      }
      // Merged boundaries pair up into the spans in which exactly one of two adjacent lines is inside the mask.
      const merged = [...(lines[y - 1] ?? []), ...(lines[y] ?? [])].sort((a, b) => a - b);
      for (let i = 0; i < merged.length; i += 2) {
        path.moveTo(merged[i], y);
        path.lineTo(merged[i + 1], y);
      }
    }
    outlines.set(label, path);
  }
  return outlines;
}

/** Return the labels that contain a voxel. */
async function findLabels([position, row, column]) {
  const boundaries = findBoundaries([await loadMasks(position)], 1, row);
  return [...boundaries].filter(([, [line]]) => line.filter((x) => x <= column).length % 2).map(([label]) => label);
}

/** Return the voxel of `label` that is nearest to its centroid, or undefined if no slice has that label. */
async function findRegionCentre(label) {
  const allRuns = [];
  for (let position = 0; position < config.shape[0]; position++) {
    const runs = (await loadMasks(position)).get(label) ?? [];
    for (let i = 0; i < runs.length; i += 3) allRuns.push({ position, row: runs[i], first: runs[i + 1], last: runs[i + 2] - 1 });
  }
  const sum = (getValue) => allRuns.reduce((total, run) => total + (run.last - run.first + 1) * getValue(run), 0);
  const centroid = [(run) => run.position, (run) => run.row, (run) => (run.first + run.last) / 2].map((get) => sum(get) / sum(() => 1));
  let [centre, minDistance] = [undefined, Infinity];
  for (const { position, row, first, last } of allRuns) {
    const voxel = [position, row, clamp(Math.round(centroid[2]), first, last)];
    const distance = Math.hypot(...voxel.map((index, axis) => index - centroid[axis]));
    if (distance < minDistance) [centre, minDistance] = [voxel, distance];
  }
  return centre;
}

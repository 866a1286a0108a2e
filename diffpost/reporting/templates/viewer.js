// The state of the viewer, its controls and the cursor's values.

const ZOOM_STEP = Math.SQRT2;
const WINDOW_DRAG_PX_PER_WIDTH = 250;

/** Return 256 packed RGBA colours that interpolate `stops`, and the same as a CSS gradient. */
function makeColourMap(stops) {
  const bytes = Uint8ClampedArray.from({ length: 4 * 256 }, (_, i) => {
    const [position, channel] = [((i >> 2) / 255) * (stops.length - 1), i & 3];
    const k = Math.min(Math.floor(position), stops.length - 2);
    return channel === 3 ? 255 : stops[k][channel] + (position - k) * (stops[k + 1][channel] - stops[k][channel]);
  });
  return { colours: new Uint32Array(bytes.buffer), gradient: `linear-gradient(90deg, ${stops.map((stop) => `rgb(${stop})`)})` };
}

const GREY_MAP = makeColourMap([[0, 0, 0], [255, 255, 255]]);
const HEAT_MAP = makeColourMap([[0, 0, 0], [80, 20, 120], [190, 55, 110], [250, 140, 70], [255, 250, 190]]);

const form = document.getElementById("viewer");
const controls = form.elements;
const panes = ["Axial", "Coronal", "Sagittal"].map((name) => new Pane(name));
let selectedVoxel = [config.initialPosition, config.shape[1] >> 1, config.shape[2] >> 1];
let hover; // The pane and the voxel under the mouse, if any
let enlargedPane;
let sampleLayer = "sample0"; // The sample that was shown last
let cursorRequestCount = 0;

const setText = (id, text) => document.getElementById(id)?.replaceChildren(text);
const formatNumber = (value, decimals = 0) => Number(value.toFixed(decimals)).toFixed(decimals).replace("-", "−");

function getScale(layer) {
  const [level, halfWidth] = [Number(controls.level.value), Math.max(controls.width.value, 1) / 2];
  return { limits: config.scales[layer] ?? [level - halfWidth, level + halfWidth], ...(layer === "std" ? HEAT_MAP : GREY_MAP) };
}

async function updateCursor() {
  const [request, table] = [++cursorRequestCount, document.getElementById("cursor")];
  const voxel = hover?.voxel ?? selectedVoxel;
  const [position, row, column] = voxel;
  const layers = ["input", "mean", "removed", "std", ...(document.getElementById("cursor-sample") ? [sampleLayer] : [])];
  table.ariaBusy = true;
  const [interval, labels, ...images] = await Promise.all([
    readInterval(voxel),
    findLabels(voxel),
    ...layers.map((layer) => loadImage(position, layer)),
  ]);
  if (request !== cursorRequestCount) return;
  const [input, mean, , std] = images;
  const prefix = mean.rmsError ? "≈ " : "";
  layers.forEach((layer, k) => {
    const value = images[k].get(row, column);
    const text = layer === "std" ? formatNumber(Math.max(value, 0), 1) : formatNumber(value);
    setText(`cursor-${layer === sampleLayer ? "sample" : layer}`, `${prefix}${text} HU`);
  });
  setText("cursor-sample-label", sampleLayer.replace("sample", "Sample "));
  setText("cursor-interval", `${prefix}${interval.map((bound) => formatNumber(bound)).join(" to ")} HU`);
  setText("cursor-index", `[${voxel.map((index, axis) => index * config.strides[axis]).join(", ")}]`);
  const names = regionRows.filter((row) => labels.includes(Number(row.dataset.label))).map((row) => row.querySelector("button").textContent);
  setText("cursor-regions", names.join(", ") || "none");
  const [inputError, meanError, stdError] = [input, mean, std].map((image) => formatNumber(image.rmsError, 1));
  Object.assign(document.getElementById("precision"), {
    hidden: !mean.rmsError,
    textContent: `≈ This slice is compressed. The typical (RMS) error is up to ${meanError} HU in the mean, ${stdError} in the standard deviation and ${inputError} in the input.`,
  });
  table.ariaBusy = false;
}

function updateLayout() {
  const { planes } = findStack(selectedVoxel[0]);
  const mainName = planes.some(({ name }) => name === enlargedPane?.name) ? enlargedPane.name : planes[0].name;
  const sideAreas = ["first", "second"];
  for (const { name, element } of panes) {
    element.classList.toggle("main", name === mainName);
    element.style.gridArea = name === mainName ? "main" : sideAreas.shift();
    element.hidden = name !== mainName && !form.classList.contains("with-reformats");
  }
}

function updateViewer() {
  const { value: layer, dataset } = form.querySelector("[name=layer]:checked");
  const { limits, gradient } = getScale(layer);
  if (layer.startsWith("sample")) sampleLayer = layer;
  controls.window.disabled = layer in config.scales;
  setText("description", dataset.description);
  setText("scale-lower", formatNumber(limits[0]));
  setText("scale-upper", `${formatNumber(limits[1])} HU`);
  document.getElementById("scale-bar").style.background = gradient;
  updateLayout();
  const overlays = { hasCrosshair: controls.crosshair.checked, hasOutlines: controls.outlines.checked };
  for (const pane of panes) pane.update({ voxel: selectedVoxel, layer, title: dataset.title, getScale, ...overlays });
  updateCursor();
}

function selectVoxel(voxel) {
  selectedVoxel = voxel;
  updateViewer();
}

/** Move the section of `pane` to `index` along its normal. */
function moveSection(pane, index) {
  const axis = pane.target.plane.normal_axis;
  index = clamp(index, 0, config.shape[axis] - 1);
  if (hover?.pane === pane) hover.voxel = hover.voxel.with(axis, index);
  selectVoxel(selectedVoxel.with(axis, index));
}

function stepSection(pane, direction) {
  if (pane.target) moveSection(pane, pane.target.index + direction);
}

function stepLayer(direction) {
  const inputs = [...controls.layer];
  inputs.at((inputs.findIndex((input) => input.checked) + direction) % inputs.length).checked = true;
  updateViewer();
}

function dragWindow(rightward, downward) {
  if (controls.window.disabled) return;
  const gain = Math.max(controls.width.value, WINDOW_DRAG_PX_PER_WIDTH) / WINDOW_DRAG_PX_PER_WIDTH;
  controls.level.value = Math.round(Number(controls.level.value) + gain * downward);
  controls.width.value = Math.max(Math.round(Number(controls.width.value) + gain * rightward), 1);
  controls.preset.value = "";
  updateViewer();
}

for (const pane of panes) {
  listenForGestures(pane, {
    onHover(voxel) {
      hover = voxel && { pane, voxel };
      updateCursor();
    },
    onClick: selectVoxel,
    onStep: (direction) => stepSection(pane, direction),
    onWindowDrag: dragWindow,
  });
  pane.slider.oninput = () => moveSection(pane, pane.slider.valueAsNumber);
  pane.element.querySelector(".zoom-in").onclick = () => pane.zoomAtVoxel(ZOOM_STEP);
  pane.element.querySelector(".zoom-out").onclick = () => pane.zoomAtVoxel(1 / ZOOM_STEP);
  pane.element.querySelector(".fit").onclick = () => pane.zoomAtVoxel(0);
  pane.element.querySelector(".enlarge").onclick = () => {
    enlargedPane = pane;
    updateLayout();
    pane.canvas.focus();
  };
}

document.onkeydown = (event) => {
  // Keys act on the pane under the mouse, or else on the pane with the focus. Form fields keep their own keys.
  const pane = hover?.pane ?? panes.find(({ element }) => element.contains(event.target));
  const isField = event.target.matches("select, input[type=number]") || (event.target.matches("input") && !hover);
  const action = {
    ArrowUp: () => stepSection(pane, -1),
    ArrowDown: () => stepSection(pane, 1),
    ArrowLeft: () => stepLayer(-1),
    ArrowRight: () => stepLayer(1),
    "+": () => pane.zoomAtVoxel(ZOOM_STEP, hover?.voxel),
    "=": () => pane.zoomAtVoxel(ZOOM_STEP, hover?.voxel),
    "-": () => pane.zoomAtVoxel(1 / ZOOM_STEP, hover?.voxel),
  }[event.key];
  if (!pane || !action || isField || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
};

form.onsubmit = (event) => event.preventDefault();
form.oninput = ({ target }) => {
  if (target === controls.preset) [controls.level.value, controls.width.value] = target.value.split(",");
  if (target === controls.level || target === controls.width) controls.preset.value = "";
  if (target.type !== "range") updateViewer();
};

for (const row of regionRows) {
  const [label, button] = [Number(row.dataset.label), row.querySelector("button")];
  button.querySelector("i").style.background = regionColours.get(label);
  button.disabled = false;
  button.onclick = async () => {
    const voxel = await findRegionCentre(label);
    if (!voxel) {
      button.disabled = true;
      return button.after(" (in no slice of this report)");
    }
    controls.crosshair.checked = true;
    selectVoxel(voxel);
    for (const pane of panes) pane.zoomAtVoxel(1);
    form.scrollIntoView();
  };
}

await loadImage(config.initialPosition, "mean"); // If the browser cannot decode it, the stills remain
document.getElementById("stills").hidden = true;
form.hidden = false;
window.onresize = () => form.style.setProperty("--viewer-top", `${form.offsetTop}px`);
window.onresize();
updateViewer();

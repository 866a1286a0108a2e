// Mouse, touch and wheel input on a pane.

const MAX_CLICK_DISTANCE_PX = 5;
const WHEEL_PX_PER_STEP = 40;
const WHEEL_PX_PER_ZOOM_FACTOR_E = 150;
const RIGHT_BUTTON_MASK = 2;

/** Pan and zoom `pane` by dragging and pinching, and pass all other input to the handlers. */
function listenForGestures(pane, { onHover, onClick, onStep, onWindowDrag }) {
  const { canvas } = pane;
  const pointers = new Map();
  let [dragDistance, wheelDistance] = [0, 0];

  const getPoint = (event) => {
    const { left, top } = canvas.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  };
  const measurePointers = () => {
    const [first, second = first] = pointers.values();
    return { centre: first.map((value, k) => (value + second[k]) / 2), span: Math.hypot(first[0] - second[0], first[1] - second[1]) };
  };

  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, getPoint(event));
    dragDistance = pointers.size > 1 ? Infinity : 0;
  };
  canvas.onpointermove = (event) => {
    if (!pointers.has(event.pointerId)) return onHover(pane.findVoxel(getPoint(event)));
    const before = measurePointers();
    pointers.set(event.pointerId, getPoint(event));
    const after = measurePointers();
    const movement = after.centre.map((value, k) => value - before.centre[k]);
    dragDistance += Math.hypot(...movement);
    if (event.buttons & RIGHT_BUTTON_MASK) onWindowDrag(...movement);
    else pane.transformView(before.span && after.span ? after.span / before.span : 1, before.centre, after.centre);
  };
  canvas.onpointerup = (event) => {
    const isClick = pointers.delete(event.pointerId) && dragDistance < MAX_CLICK_DISTANCE_PX && event.button === 0;
    const voxel = isClick && pane.findVoxel(getPoint(event));
    if (voxel) onClick(voxel);
  };
  canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
  canvas.onpointerleave = () => onHover(undefined);
  canvas.oncontextmenu = (event) => event.preventDefault();

  const handleWheel = (event) => {
    // A trackpad reports a pinch as a wheel event with ctrlKey. A notch of a mouse wheel is one step, whatever its size.
    const distance = clamp(event.deltaMode ? event.deltaY * WHEEL_PX_PER_STEP : event.deltaY, -WHEEL_PX_PER_STEP, WHEEL_PX_PER_STEP);
    if (event.ctrlKey || event.metaKey) {
      pane.transformView(Math.exp(-distance / WHEEL_PX_PER_ZOOM_FACTOR_E), getPoint(event));
    } else if (pane.slider.hidden || pane.slider.disabled) {
      return; // There is nothing to step through, so the page scrolls
    } else if (Math.abs((wheelDistance += distance)) >= WHEEL_PX_PER_STEP) {
      onStep(Math.sign(wheelDistance));
      wheelDistance = 0;
    }
    event.preventDefault();
  };
  canvas.addEventListener("wheel", handleWheel, { passive: false });
}

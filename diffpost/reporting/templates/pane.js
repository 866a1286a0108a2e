// One of the axial, coronal and sagittal views. Points are in CSS pixels from the top left corner of its canvas.

const MAX_ZOOM = 64;
const MAX_SMOOTHED_VOXEL_PX = 12; // Larger voxels are drawn as squares
const MIN_STATED_TILT_DEGREES = 3;
const YIELD_INTERVAL_MS = 50;
const PROGRESS_INTERVAL_MS = 400;
const CROSSHAIR_GAP_PX = 16;

class Pane {
  zoom = 1; // Relative to the size that fits
  offset = [0, 0]; // From the centre of the canvas to the centre of the image, in mm
  bitmap = document.createElement("canvas");

  constructor(name) {
    this.name = name;
    this.element = document.getElementById(name.toLowerCase());
    this.canvas = this.element.querySelector("canvas");
    this.slider = this.element.querySelector("input");
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  /** Show the section through `state.voxel`. Calls made while one is loading are merged into the latest. */
  async update(state) {
    const stack = findStack(state.voxel[0]);
    const plane = stack.planes.find(({ name }) => name === this.name);
    this.state = state;
    this.target = plane && new Section(stack, plane, state.voxel, state.layer);
    this.updateControls(plane);
    if (this.isLoading) return;
    this.element.ariaBusy = this.isLoading = true;
    while (this.target && !(this.target.equals(this.section) && this.section.isLoaded)) await this.load(this.target);
    if (!this.target) this.section = undefined;
    this.paint();
    this.element.ariaBusy = this.isLoading = false;
  }

  /** Load `section`. A reformat is painted as it fills, and abandoned if another is requested. */
  async load(section) {
    let [yieldTime, paintTime] = [performance.now() + YIELD_INTERVAL_MS, 0];
    for await (const _ of section.load()) {
      if (!section.isReformat || performance.now() < yieldTime) continue;
      if (!section.equals(this.target)) return;
      if (performance.now() > paintTime) {
        this.section = section;
        this.paint();
        paintTime = performance.now() + PROGRESS_INTERVAL_MS;
      }
      await new Promise((resolve) => setTimeout(resolve));
      yieldTime = performance.now() + YIELD_INTERVAL_MS;
    }
    this.section = section;
    if (!section.equals(this.target)) this.paint();
  }

  updateControls(plane) {
    const select = (selector) => this.element.querySelector(selector);
    select(".absent").hidden = Boolean(plane);
    this.element.querySelectorAll(".mark").forEach((mark, edge) => (mark.textContent = plane?.marks[edge] ?? ""));
    for (const control of this.element.querySelectorAll(".bar > *")) control.disabled = !plane;
    select(".title").textContent = plane ? this.state.title : "";
    select(".location").textContent = "";
    if (!plane) return;
    const axis = plane.normal_axis;
    const index = this.state.voxel[axis];
    Object.assign(this.slider, { max: config.shape[axis] - 1, value: index, hidden: config.shape[axis] < 2 });
    const parts = [plane.marks ? this.name : `${this.name} (assumed)`];
    if (plane.tilt_degrees >= MIN_STATED_TILT_DEGREES) parts.push(`tilted ${plane.tilt_degrees}°`);
    if (axis === 0) parts.push(`slice ${index * config.strides[0] + 1} of ${config.scanShape[0]}`);
    if (stacks.length > 1) parts.push(`part ${stacks.indexOf(this.target.stack) + 1} of ${stacks.length}`);
    select(".location").textContent = parts.join(", ");
  }

  /** Map the values of the section to colours, and draw them. */
  paint() {
    if (this.section) {
      const { values, shape: [height, width], layer } = this.section;
      const { limits: [lower, upper], colours } = this.state.getScale(layer);
      const picture = new ImageData(width, height);
      const pixels = new Uint32Array(picture.data.buffer);
      const gain = 255 / (upper - lower);
      for (let i = 0; i < values.length; i++) {
        const level = (values[i] - lower) * gain + 0.5;
        if (!Number.isNaN(level)) pixels[i] = colours[level < 0 ? 0 : level > 255 ? 255 : level | 0];
      }
      Object.assign(this.bitmap, { width, height }).getContext("2d").putImageData(picture, 0, 0);
    }
    this.draw();
  }

  /** Return the width and height of the section in mm. */
  getExtent() {
    const { plane, shape } = this.section;
    return plane.matrix.map(([perLine, perPixel]) => Math.abs(perLine) * shape[0] + Math.abs(perPixel) * shape[1]);
  }

  getPixelsPerMillimetre() {
    const [width, height] = this.getExtent();
    return this.zoom * Math.min(this.canvas.clientWidth / width, this.canvas.clientHeight / height);
  }

  /** Return the transform from (x, y) of the bitmap to points. */
  getTransform() {
    const { plane: { matrix: [rightward, downward] }, shape: [height, width] } = this.section;
    return new DOMMatrix()
      .translate(this.canvas.clientWidth / 2, this.canvas.clientHeight / 2)
      .scale(this.getPixelsPerMillimetre())
      .translate(...this.offset)
      .multiply(new DOMMatrix([rightward[1], downward[1], rightward[0], downward[0], 0, 0]))
      .translate(-width / 2, -height / 2);
  }

  /** Return the voxel at a point, or undefined outside the image. */
  findVoxel([x, y]) {
    if (!this.section) return undefined;
    const { axes, origin, shape, plane, index } = this.section;
    const point = this.getTransform().inverse().transformPoint({ x, y });
    const indices = [Math.floor(point.y), Math.floor(point.x)];
    if (!indices.every((value, k) => value >= 0 && value < shape[k])) return undefined;
    const voxel = [];
    voxel[plane.normal_axis] = index;
    axes.forEach((axis, k) => (voxel[axis] = origin[k] + indices[k]));
    return voxel;
  }

  /** Return the point at the centre of a voxel, projected onto the section. */
  findPoint(voxel) {
    const [y, x] = this.section.axes.map((axis, k) => voxel[axis] - this.section.origin[k] + 0.5);
    const point = this.getTransform().transformPoint({ x, y });
    return [point.x, point.y];
  }

  /** Multiply the zoom by `factor`, and move what was at the point `from` to the point `to`. */
  transformView(factor, from, to = from) {
    if (!this.section) return;
    const centre = [this.canvas.clientWidth / 2, this.canvas.clientHeight / 2];
    const oldScale = this.getPixelsPerMillimetre();
    this.zoom = clamp(this.zoom * factor, 1, MAX_ZOOM);
    const scale = this.getPixelsPerMillimetre();
    this.offset = this.getExtent().map((extent, k) => {
      const offset = this.offset[k] - (from[k] - centre[k]) / oldScale + (to[k] - centre[k]) / scale;
      const limit = this.zoom > 1 ? extent / 2 : 0;
      return clamp(offset, -limit, limit);
    });
    this.draw();
  }

  /** Multiply the zoom by `factor` about `voxel`, and bring that voxel into view. */
  zoomAtVoxel(factor, voxel = this.state.voxel) {
    if (!this.section) return;
    const point = this.findPoint(voxel);
    const size = [this.canvas.clientWidth, this.canvas.clientHeight];
    const isVisible = point.every((value, k) => value >= 0 && value <= size[k]);
    this.transformView(factor, point, isVisible ? point : size.map((length) => length / 2));
  }

  draw() {
    const { canvas, section } = this;
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
    canvas.classList.toggle("zoomed", this.zoom > 1);
    if (!section || !canvas.width || !canvas.height) return;
    const context = canvas.getContext("2d");
    const transform = this.getTransform();
    const { a, b, c, d, e, f } = transform;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.save();
    context.transform(a, b, c, d, e, f);
    context.imageSmoothingEnabled = Math.min(Math.hypot(a, b), Math.hypot(c, d)) < MAX_SMOOTHED_VOXEL_PX;
    context.drawImage(this.bitmap, 0, 0);
    context.restore();
    context.lineWidth = 1.5;
    for (const [label, outline] of (this.state.hasOutlines && section.outlines) || []) {
      const path = new Path2D();
      path.addPath(outline, transform);
      context.strokeStyle = regionColours.get(label) ?? "white";
      context.stroke(path);
    }
    if (this.state.hasCrosshair) this.drawCrosshair(context, transform);
  }

  /** Draw lines along the array axes through the current voxel: the traces of the other two views. */
  drawCrosshair(context, { a, b, c, d }) {
    const [x, y] = this.findPoint(this.state.voxel);
    const length = this.canvas.clientWidth + this.canvas.clientHeight;
    Object.assign(context, { lineWidth: 1, strokeStyle: "rgb(110 190 255 / 55%)" });
    context.beginPath();
    for (const [dx, dy] of [[a, b], [-a, -b], [c, d], [-c, -d]]) {
      const norm = Math.hypot(dx, dy);
      context.moveTo(x + (CROSSHAIR_GAP_PX * dx) / norm, y + (CROSSHAIR_GAP_PX * dy) / norm);
      context.lineTo(x + (length * dx) / norm, y + (length * dy) / norm);
    }
    context.stroke();
  }
}

// Draws shapes and the graticule on a canvas, in pixels.

const GROUND = "#f1f4f7";
const GRATICULE_STEPS = [90, 45, 30, 20, 10, 5, 2, 1].concat(
  [0.1, 0.01, 0.001, 0.0001, 0.00001].flatMap((unit) => [5 * unit, 2 * unit, unit]));
const GRATICULE_PIXELS = 150;
const MARGIN_PIXELS = 10;

/** Calls `draw` with a shape's path, once for each time that the world repeats it in view. */
function trace(pen, camera, shape, radius, draw) {
  const { scale } = camera;
  const [left, top] = camera.toPlane(-MARGIN_PIXELS, -MARGIN_PIXELS);
  const [right, bottom] = camera.toPlane(innerWidth + MARGIN_PIXELS, innerHeight + MARGIN_PIXELS);
  if (shape.bottom < top || shape.top > bottom) return;
  const size = Math.max(shape.right - shape.left, shape.bottom - shape.top) * scale;
  for (let lap = Math.ceil(left - shape.right); lap <= right - shape.left; lap++) {
    const [x0, y0] = camera.toScreen(lap, 0);
    pen.beginPath();
    if (size < 2) {
      // What is too small to see is still shown.
      const dot = shape.dimension === POINT ? radius : 1.5;
      pen.arc(x0 + shape.left * scale, y0 + shape.top * scale, dot, 0, 2 * Math.PI);
      draw(POINT, size);
      continue;
    }
    for (const path of shape.paths) {
      let [lastX, lastY] = [x0 + path[0] * scale, y0 + path[1] * scale];
      pen.moveTo(lastX, lastY);
      for (let at = 2; at < path.length; at += 2) {
        const [x, y] = [x0 + path[at] * scale, y0 + path[at + 1] * scale];
        if (Math.abs(x - lastX) + Math.abs(y - lastY) < 0.7 && at < path.length - 2) continue;
        pen.lineTo((lastX = x), (lastY = y));
      }
    }
    draw(shape.dimension, size);
  }
}

function paintLand(pen, camera, shapes) {
  pen.fillStyle = "#fff";
  for (const shape of shapes) {
    if (shape.dimension === POLYGON) trace(pen, camera, shape, 2, () => pen.fill("evenodd"));
  }
}

function paintBorders(pen, camera, shapes) {
  Object.assign(pen, { strokeStyle: "#44546a55", lineWidth: 0.9, lineJoin: "round" });
  for (const shape of shapes) trace(pen, camera, shape, 2, () => pen.stroke());
}

function paintRows(pen, camera, shapes, classOfRow) {
  const crowding = Math.log10(shapes.length + 1);
  const [radius, width] = [clamp(8 - 1.4 * crowding, 2, 6), clamp(3.4 - 0.7 * crowding, 1, 2.5)];
  Object.assign(pen, { lineJoin: "round", lineCap: "round", globalAlpha: 0.85 });
  for (const shape of shapes) {
    const { colour } = classOfRow[shape.row];
    trace(pen, camera, shape, radius, (dimension, size) => {
      if (dimension === LINE) {
        Object.assign(pen, { strokeStyle: colour, lineWidth: width }).stroke();
        return;
      }
      Object.assign(pen, { fillStyle: colour }).fill("evenodd");
      if (shape.dimension === POINT ? radius > 3 : size > 9) {
        const strokeStyle = dimension === POINT ? "#1c273388" : "#1c27332e";
        Object.assign(pen, { strokeStyle, lineWidth: 0.7 }).stroke();
      }
    });
  }
  pen.globalAlpha = 1;
}

function paintChosen(pen, camera, shapes) {
  for (const [strokeStyle, lineWidth] of [["#fff", 5], ["#1c2733", 2.2]]) {
    Object.assign(pen, { strokeStyle, lineWidth, lineJoin: "round", lineCap: "round" });
    for (const shape of shapes) trace(pen, camera, shape, 7, () => pen.stroke());
  }
}

/** The meridians and parallels in view, each with its pixel and its label. */
function graticule(camera) {
  const [left, top] = camera.toPlane(0, 0);
  const [right, bottom] = camera.toPlane(innerWidth, innerHeight);
  const lines = (from, to, pixelsADegree, pixel, [below, above]) => {
    const step = GRATICULE_STEPS.findLast((each) => each * pixelsADegree >= GRATICULE_PIXELS) ?? 90;
    const found = [];
    for (let number = Math.ceil(from / step); number * step <= to; number++) {
      const degrees = number * step;
      const within = Number((degrees - 360 * Math.round(degrees / 360)).toFixed(5));
      const side = within % 180 === 0 ? "" : within < 0 ? below : above;
      found.push({ at: Math.round(pixel(degrees)) + 0.5, label: `${Math.abs(within)}°${side}` });
    }
    return found;
  };
  const across = camera.scale / 360;
  const down = across / Math.cos(latitudeOf(camera.y) * DEGREE);
  return {
    meridians: lines(360 * left, 360 * right, across, (at) => camera.toScreen(xOf(at), 0)[0], "WE"),
    parallels: lines(latitudeOf(bottom), latitudeOf(top), down, (at) => camera.toScreen(0, yOf(at))[1], "SN"),
  };
}

function paintGraticule(pen, { meridians, parallels }) {
  pen.fillStyle = "#1c273312";
  for (const { at } of meridians) pen.fillRect(at - 0.5, 0, 1, innerHeight);
  for (const { at } of parallels) pen.fillRect(0, at - 0.5, innerWidth, 1);
}

function paintLabels(pen, { meridians, parallels }) {
  const font = "11px system-ui, sans-serif";
  Object.assign(pen, { font, fillStyle: "#5b6876", strokeStyle: "#fffc", lineWidth: 3 });
  const write = (...text) => {
    pen.strokeText(...text);
    pen.fillText(...text);
  };
  pen.textAlign = "left";
  for (const { at, label } of meridians) write(label, at + 4, innerHeight - 7);
  pen.textAlign = "right";
  for (const { at, label } of parallels) if (at < innerHeight - 20) write(label, innerWidth - 7, at - 4);
}

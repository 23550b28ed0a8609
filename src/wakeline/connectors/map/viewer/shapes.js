// Shapes on the Mercator plane, where the world is 1 wide, x runs east and y runs south.

const [POINT, LINE, POLYGON] = [0, 1, 2];
const UNITS_A_DEGREE = 1e7;
const LAST_LATITUDE = 89.99;
const DEGREE = Math.PI / 180;

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const xOf = (longitude) => longitude / 360;
const yOf = (latitude) =>
  -Math.asinh(Math.tan(clamp(latitude, -LAST_LATITUDE, LAST_LATITUDE) * DEGREE)) / (2 * Math.PI);
const latitudeOf = (y) => Math.atan(Math.sinh(-2 * Math.PI * y)) / DEGREE;

function unpacked(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = letters.charCodeAt(at);
  return new Int32Array(bytes.buffer);
}

/** Single points, lines and polygons, each with its row, its paths and its box. */
function readShapes(packed) {
  const [rows, dimensions, pathCounts, vertexCounts, coordinates] =
    ["row", "dimension", "paths", "vertices", "coordinates"].map((name) => unpacked(packed[name]));
  const plane = Float64Array.from(coordinates, (units, at) =>
    (at % 2 ? yOf : xOf)(units / UNITS_A_DEGREE));
  let [path, end] = [0, 0];
  const shapes = Array.from(rows, (row, number) => {
    const paths = Array.from({ length: pathCounts[number] }, () =>
      plane.subarray(end, (end += 2 * vertexCounts[path++])));
    return { row, dimension: dimensions[number], paths, ...boxOf(paths[0]) };
  });
  // In the order of drawing, so that points lie on top.
  return shapes.sort((one, other) => other.dimension - one.dimension);
}

function boxOf(path) {
  let [left, top, right, bottom] = [Infinity, Infinity, -Infinity, -Infinity];
  for (let at = 0; at < path.length; at += 2) {
    [left, right] = [Math.min(left, path[at]), Math.max(right, path[at])];
    [top, bottom] = [Math.min(top, path[at + 1]), Math.max(bottom, path[at + 1])];
  }
  return { left, top, right, bottom };
}

/** The narrowest box around all shapes, which may reach across the antimeridian. */
function extentOf(shapes) {
  if (!shapes.length) return { left: -0.5, right: 0.5, top: yOf(75), bottom: yOf(-60) };
  const fromWest = [...shapes].sort((one, other) => one.left - other.left);
  let { left, right, top, bottom } = fromWest[0];
  let gap = { from: 0, to: 0 };
  for (const shape of fromWest) {
    if (shape.left - right > gap.to - gap.from) gap = { from: right, to: shape.left };
    right = Math.max(right, shape.right);
    [top, bottom] = [Math.min(top, shape.top), Math.max(bottom, shape.bottom)];
  }
  if (gap.to - gap.from > 1 - (right - left)) [left, right] = [gap.to, gap.from + 1];
  return { left, right, top, bottom };
}

/** Whether a place is inside a shape, or within `reach` of a point or a line. */
function touches(shape, x, y, reach) {
  x += Math.round((shape.left + shape.right) / 2 - x);
  const isInBox = x >= shape.left - reach && x <= shape.right + reach
    && y >= shape.top - reach && y <= shape.bottom + reach;
  if (!isInBox || shape.dimension === POINT) return isInBox;
  if (Math.max(shape.right - shape.left, shape.bottom - shape.top) < reach) return true;
  let isInside = false;
  for (const path of shape.paths) {
    for (let at = 2; at < path.length; at += 2) {
      const [x0, y0] = [path[at - 2] - x, path[at - 1] - y];
      const [dx, dy] = [path[at] - path[at - 2], path[at + 1] - path[at - 1]];
      if (shape.dimension === LINE) {
        const along = clamp(-(x0 * dx + y0 * dy) / (dx * dx + dy * dy) || 0, 0, 1);
        if (Math.hypot(x0 + along * dx, y0 + along * dy) <= reach) return true;
      } else if (y0 > 0 !== path[at + 1] > y && x0 - (y0 * dx) / dy > 0) {
        isInside = !isInside;
      }
    }
  }
  return isInside;
}

// Puts the page together.

const PICK_PIXELS = 7;
// A picture that takes longer than this is moved as it is, and drawn again once the view rests.
const [SLOW_MS, REST_MS] = [40, 150];
const NARROW_PIXELS = 700;

const data = JSON.parse(byId("data").textContent);
const shapes = readShapes(data.shapes);
const areas = shapes.filter((shape) => shape.dimension === POLYGON);
const marks = shapes.slice(areas.length);
const context = data.context ? readShapes(data.context) : [];
const extent = extentOf(shapes.length ? shapes : context);
const canvas = byId("map");
const picture = { canvas: element("canvas"), isStale: true, ms: 0 };
const camera = new Camera(repaint);
const popup = new Popup(data.fields, repaint);
let [classOfRow, frame, rest] = [[], 0, 0];

function blankPen(on) {
  on.width = Math.max(innerWidth * devicePixelRatio, 1);
  on.height = Math.max(innerHeight * devicePixelRatio, 1);
  const pen = on.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.fillStyle = GROUND;
  pen.fillRect(0, 0, innerWidth, innerHeight);
  return pen;
}

function drawPicture() {
  const started = performance.now();
  const pen = blankPen(picture.canvas);
  paintLand(pen, camera, context);
  paintGraticule(pen, graticule(camera));
  paintRows(pen, camera, areas, classOfRow);
  paintBorders(pen, camera, context);
  paintRows(pen, camera, marks, classOfRow);
  Object.assign(picture, {
    corners: [camera.toPlane(0, 0), camera.toPlane(innerWidth, innerHeight)],
    isStale: false,
    ms: performance.now() - started,
  });
}

function paint() {
  clearTimeout(rest);
  if (picture.isStale || picture.ms < SLOW_MS) drawPicture();
  else if (String(picture.corners[0]) !== String(camera.toPlane(0, 0))) rest = setTimeout(redraw, REST_MS);
  const pen = blankPen(canvas);
  const [[left, top], [right, bottom]] = picture.corners.map((corner) => camera.toScreen(...corner));
  pen.drawImage(picture.canvas, left, top, right - left, bottom - top);
  paintChosen(pen, camera, shapes.filter((shape) => shape.row === popup.row));
  paintLabels(pen, graticule(camera));
  showScale(camera.metresAPixel);
  popup.follow(camera);
  canvas.ariaBusy = "false";
}

function repaint() {
  canvas.ariaBusy = "true";
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(paint);
}

function redraw() {
  picture.isStale = true;
  repaint();
}

function recolour() {
  const { classes, ofRow } = classify(data.fields[byId("field").value], data.count);
  classOfRow = ofRow;
  showLegend(classes);
  redraw();
}

function showEverything() {
  camera.fit(extent, innerWidth > NARROW_PIXELS ? byId("key").getBoundingClientRect().right : 0);
}

function pick(left, top) {
  const place = camera.toPlane(left, top);
  const within = (some, pixels) => some.filter((shape) => touches(shape, ...place, pixels / camera.scale));
  const around = within(areas, 0);
  const found = [...(around.length ? around : within(areas, PICK_PIXELS)), ...within(marks, PICK_PIXELS)];
  popup.open([...new Set(found.reverse().map((shape) => shape.row))], place);
}

byId("field").append(...data.fields.map(({ name }, at) => new Option(name, at, false, name === data.coloured)));
byId("field").onchange = recolour;
byId("closer").onclick = () => camera.zoom(2);
byId("farther").onclick = () => camera.zoom(0.5);
byId("everything").onclick = showEverything;
byId("key").open = innerWidth > NARROW_PIXELS;
addEventListener("resize", redraw);
steer(camera, canvas, pick);
showCount(data.count, shapes);
recolour();
showEverything();

// What part of the plane is in view, and the gestures that move it.

const EQUATOR_METRES = 40075016.7;
// Pixels for the whole world: at the most, one is about 4 cm.
const [LEAST_SCALE, MOST_SCALE, MOST_SCALE_AT_FIRST] = [256, 2 ** 30, 2 ** 25];
const CLICK_PIXELS = 4;

class Camera {
  x = 0;
  y = 0;
  scale = LEAST_SCALE;

  constructor(onMove) {
    this.onMove = onMove;
  }

  toPlane(left, top) {
    return [this.x + (left - innerWidth / 2) / this.scale, this.y + (top - innerHeight / 2) / this.scale];
  }

  toScreen(x, y) {
    return [(x - this.x) * this.scale + innerWidth / 2, (y - this.y) * this.scale + innerHeight / 2];
  }

  get metresAPixel() {
    return (EQUATOR_METRES * Math.cos(latitudeOf(this.y) * DEGREE)) / this.scale;
  }

  /** Shows a box, clear of the `covered` pixels on the left. */
  fit({ left, right, top, bottom }, covered) {
    const across = (0.86 * (innerWidth - covered)) / (right - left);
    const down = (0.86 * innerHeight) / (bottom - top);
    this.scale = clamp(Math.min(across, down), LEAST_SCALE, MOST_SCALE_AT_FIRST);
    [this.x, this.y] = [(left + right) / 2, (top + bottom) / 2];
    this.pan(covered / 2, 0);
  }

  pan(right, down) {
    this.x -= right / this.scale;
    this.y = clamp(this.y - down / this.scale, yOf(90), yOf(-90));
    this.onMove();
  }

  /** The place at the given pixel stays where it is. */
  zoom(factor, left = innerWidth / 2, top = innerHeight / 2) {
    const place = this.toPlane(left, top);
    this.scale = clamp(this.scale * factor, LEAST_SCALE, MOST_SCALE);
    const [movedLeft, movedTop] = this.toScreen(...place);
    this.pan(left - movedLeft, top - movedTop);
  }
}

function steer(camera, element, onPick) {
  const pointers = new Map();
  let travelled = 0;
  element.onpointerdown = (event) => {
    // Another button may open a menu, which swallows its release.
    if (event.button) return;
    element.setPointerCapture(event.pointerId);
    travelled = pointers.size ? Infinity : 0;
    pointers.set(event.pointerId, event);
  };
  element.onpointermove = (event) => {
    const before = pointers.get(event.pointerId);
    if (!before) return;
    const other = [...pointers.values()].find((each) => each !== before);
    pointers.set(event.pointerId, event);
    const [right, down] = [event.x - before.x, event.y - before.y];
    travelled += Math.hypot(right, down);
    if (!other) return camera.pan(right, down);
    // What lies midway between the fingers stays there.
    const apart = (one) => Math.hypot(one.x - other.x, one.y - other.y) || 1;
    camera.pan(right / 2, down / 2);
    camera.zoom(apart(event) / apart(before), (event.x + other.x) / 2, (event.y + other.y) / 2);
  };
  element.onpointercancel = (event) => pointers.delete(event.pointerId);
  element.onpointerup = (event) => {
    if (pointers.delete(event.pointerId) && travelled < CLICK_PIXELS) onPick(event.x, event.y);
  };
  element.ondblclick = (event) => camera.zoom(2, event.x, event.y);
  element.addEventListener("wheel", (event) => {
    event.preventDefault();
    // A pinch on a trackpad comes as small turns of the wheel with Ctrl.
    const pixels = event.deltaY * (event.deltaMode ? 30 : event.ctrlKey ? 3 : 1);
    camera.zoom(2 ** clamp(-pixels / 200, -1, 1), event.x, event.y);
  }, { passive: false });
  const keys = {
    ArrowLeft: () => camera.pan(100, 0),
    ArrowRight: () => camera.pan(-100, 0),
    ArrowUp: () => camera.pan(0, 100),
    ArrowDown: () => camera.pan(0, -100),
    "+": () => camera.zoom(2),
    "=": () => camera.zoom(2),
    "-": () => camera.zoom(0.5),
    Enter: () => onPick(innerWidth / 2, innerHeight / 2),
  };
  // Keys work wherever the focus is, unless the browser or that control has a use for them.
  addEventListener("keydown", (event) => {
    const users = event.key === "Enter" ? "select, button, summary" : "select, #popup div";
    const isTaken = event.ctrlKey || event.metaKey || event.altKey || event.target.closest(users);
    if (!isTaken) keys[event.key]?.();
  });
}

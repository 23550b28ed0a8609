// The legend, the scale bar and the pop-up. Values only ever become text nodes.

const MOST_IN_LEGEND = DISTINCT.length;
const SCALE_PIXELS = 130;

const byId = (id) => document.getElementById(id);
const counted = (count) => count.toLocaleString("en");

function element(name, ...children) {
  const made = document.createElement(name);
  made.append(...children);
  return made;
}

function showCount(count, shapes) {
  const unplaced = count - new Set(shapes.map((shape) => shape.row)).size;
  const rows = count === 1 ? "1 row" : `${count ? counted(count) : "No"} rows`;
  byId("count").textContent = unplaced ? `${rows}, ${counted(unplaced)} with no position` : rows;
}

function showLegend(classes) {
  const valued = classes.filter((each) => each.colour !== NO_VALUE.colour);
  const entry = ({ label, colour, count }) => {
    const swatch = element("i");
    swatch.style.background = colour;
    const item = element("li", swatch, element("span", label), element("small", counted(count)));
    return Object.assign(item, { title: label });
  };
  const entries = valued.slice(0, MOST_IN_LEGEND).map(entry);
  if (valued.length > MOST_IN_LEGEND) {
    const note = `and ${counted(valued.length - MOST_IN_LEGEND)} more, in the same colours`;
    entries.push(Object.assign(element("li", note), { className: "note" }));
  }
  byId("legend").replaceChildren(...entries, ...classes.slice(valued.length).map(entry));
}

function showScale(metresAPixel) {
  const most = metresAPixel * SCALE_PIXELS;
  const unit = 10 ** Math.floor(Math.log10(most));
  const metres = unit * [5, 2, 1].find((times) => times * unit <= most);
  const bar = byId("scale");
  bar.textContent = metres < 1000 ? `${counted(metres)} m` : `${counted(metres / 1000)} km`;
  bar.style.width = `${metres / metresAPixel}px`;
}

/** Shows the rows at one place, one at a time. */
class Popup {
  rows = [];
  at = 0;

  constructor(fields, onChange) {
    Object.assign(this, { fields, onChange });
    byId("earlier").onclick = () => this.turnTo(this.at - 1);
    byId("later").onclick = () => this.turnTo(this.at + 1);
    byId("close").onclick = () => this.open([]);
    addEventListener("keydown", (event) => event.key === "Escape" && this.open([]));
  }

  get row() {
    return this.rows[this.at];
  }

  open(rows, place) {
    Object.assign(this, { rows, place });
    byId("popup").hidden = !rows.length;
    byId("earlier").hidden = byId("later").hidden = rows.length < 2;
    this.turnTo(0);
  }

  turnTo(at) {
    const { length } = this.rows;
    if (length) {
      this.at = (at + length) % length;
      byId("place").textContent =
        length > 1 ? `${counted(this.at + 1)} of ${counted(length)} here` : `Row ${counted(this.row + 1)}`;
      byId("values").replaceChildren(...this.fields.map((field) =>
        element("tr", element("th", field.name), element("td", shown(field.values[this.row], field)))));
    }
    this.onChange();
  }

  /** Stays beside its place, and within the window. */
  follow(camera) {
    if (!this.rows.length) return;
    const [left, top] = camera.toScreen(...this.place);
    const { offsetWidth: width, offsetHeight: height, style } = byId("popup");
    const beside = left + width + 24 < innerWidth ? left + 16 : left - width - 16;
    style.left = `${clamp(beside, 8, innerWidth - width - 8)}px`;
    style.top = `${clamp(beside < 8 ? top + 16 : top - 24, 8, innerHeight - height - 8)}px`;
  }
}

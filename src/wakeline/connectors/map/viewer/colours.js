// From a field's values to classes, each with a label and a colour.

const DISTINCT = ["#1f6fb5", "#e8801a", "#2b9a66", "#d0394b", "#8459c4", "#12a3b4", "#d45fa6",
  "#8f6340", "#9ba312", "#44546a"];
const RISING = ["#f7e08c", "#f8b95c", "#f28a47", "#dd5850", "#b0305f", "#78206b", "#3f1458"];
const COLD_TO_HOT = ["#2166ac", "#67a9cf", "#c3ddec", "#dedcd3", "#fbcdb2", "#ee8560", "#b2182b"];
const NO_VALUE = { label: "no value", colour: "#aab3bc" };
const SPOTS = ["Cold, 99% confidence", "Cold, 95%", "Cold, 90%", "Not significant",
  "Hot, 90%", "Hot, 95%", "Hot, 99% confidence"];

// The share of values below each class but the first. The highest few are what readers look for.
const SHARES = [0.24, 0.45, 0.64, 0.79, 0.9, 0.97];

const upTo = (maximumSignificantDigits) => new Intl.NumberFormat("en", { maximumSignificantDigits });
const [fewDigits, someDigits, allDigits] = [upTo(6), upTo(9), upTo(15)];

function number(value) {
  const size = Math.abs(value);
  if (size && size < 1e-6) return value.toExponential(2);
  return (size < 1 ? fewDigits : size < 1e8 ? someDigits : allDigits).format(value);
}

function shown(value, field) {
  if (value === null) return "–";
  if (field.type === "time") return value.replace("T", " ").replace("Z", " UTC");
  if (field.type !== "float" || field.isKey) return String(value);
  return number(value);
}

/** The classes in the legend's order, with their counts, and the class of each row. */
function classify(field, count) {
  if (!field) return { classes: [], ofRow: Array(count).fill({ colour: DISTINCT[0] }) };
  const known = field.values.filter((value) => value !== null);
  const isCategory = field.type === "text" || field.isKey || !known.length;
  const scheme = field.name.endsWith("gi_bin") && known.every((bin) => SPOTS[bin + 3])
    ? spots : isCategory ? categories : ranges;
  const { classes, find } = scheme(known, field);
  const missing = { ...NO_VALUE };
  const ofRow = field.values.map((value) => (value === null ? missing : find(value)));
  for (const each of ofRow) each.count = (each.count ?? 0) + 1;
  return { classes: [...classes, missing].filter((each) => each.count), ofRow };
}

function spots() {
  const classes = SPOTS.map((label, at) => ({ label, colour: COLD_TO_HOT[at] }));
  return { classes: [...classes].reverse(), find: (bin) => classes[bin + 3] };
}

function categories(known, field) {
  const counts = new Map();
  for (const value of known) counts.set(value, (counts.get(value) ?? 0) + 1);
  const commonest = [...counts].sort(([a, m], [b, n]) => n - m || (a < b ? -1 : 1));
  const classes = new Map(commonest.map(([value], at) =>
    [value, { label: shown(value, field), colour: DISTINCT[at % DISTINCT.length] }]));
  return { classes: [...classes.values()], find: (value) => classes.get(value) };
}

/** Classes that follow how the values are spread, and begin at round numbers. */
function ranges(known, field) {
  const isTime = field.type === "time";
  const asNumber = isTime ? Date.parse : Number;
  const sorted = Float64Array.from(new Set(known), (value) => asNumber(value)).sort();
  const [least, most] = [sorted[0], sorted.at(-1)];
  const share = (part) => sorted[Math.floor(part * sorted.length)];
  const label = (value) => isTime
    ? new Date(value).toISOString().slice(0, 19).replace("T", " ")
    : number(value);

  const isFew = sorted.length <= RISING.length;
  const digits = 2 + Math.max(0, Math.floor(Math.log10(Math.abs(most) / (most - least))));
  const rounded = (value) => (isTime ? value : Number(value.toPrecision(Math.min(digits, 15))));
  const inner = SHARES.map((part) => rounded(share(part)));
  const starts = isFew ? [...sorted] : [...new Set([least, ...inner.filter((at) => at > least)])];
  const text = (start, at) => {
    if (isFew || (field.type === "int" && starts[at + 1] === start + 1)) return label(start);
    if (at === 0) return `${isTime ? "before" : "under"} ${label(starts[1] ?? most)}`;
    if (isTime) return `from ${label(start)}`;
    if (at === starts.length - 1) return `${label(start)} or more`;
    return `${label(start)} to ${label(starts[at + 1] - (field.type === "int"))}`;
  };
  const shade = (at) => (starts.length > 1 ? at / (starts.length - 1) : 0.5);
  const classes = starts.map((start, at) =>
    ({ label: text(start, at), colour: RISING[Math.round(shade(at) * (RISING.length - 1))] }));
  const find = (value) => classes[starts.findLastIndex((start) => start <= asNumber(value))];
  return { classes: [...classes].reverse(), find };
}

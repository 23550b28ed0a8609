/** An analytic's settings as a graph, and the edits that change its wiring. */
import type { Catalog } from "../../api/resources";
import { componentFor } from "../../forms/presets";
import {
  asList,
  asMapping,
  asText,
  changed,
  isMapping,
  type Settings,
  unlessEmpty,
  without,
} from "../../forms/values";

const SECTIONS = ["feeds", "sources", "steps", "outputs"] as const;
export type Section = (typeof SECTIONS)[number];

/** A feed or source of the workspace. */
interface Shelved {
  kind: string;
  name: string;
  type?: string | null;
}

export interface Part {
  /** An output may share its name with an input or step. */
  id: string;
  section: Section;
  name: string;
  /** Its `type`, `tool` or `preset`. */
  type: string;
  /** Undefined for a feed or source that is the workspace's. */
  settings?: Settings;
  /** Whose rows it takes, and whose it looks at. */
  from: string[];
  looksAt: string[];
}

export const idOf = (section: Section, name: string) => `${section}/${name}`;
export const selectorOf = (section: Section) => (section === "steps" ? "tool" : "type");

// A call that names an input. Text in single quotes is matched first, so that it is passed over.
const CALL = /'(?:[^']|'')*'|\b((?:inside|entered|exited|near)\s*\(\s*)(?:"([^"]+)"|(\w+))/gi;

function calledIn(value: unknown): string[] {
  if (typeof value === "string")
    return [...value.matchAll(CALL)].flatMap(([, , quoted, bare]) => quoted ?? bare ?? []);
  return Object.values(asMapping(value)).flatMap(calledIn);
}

export function partsOf(analytic: Settings, shelf: Shelved[], placed: string[] = []): Part[] {
  const own: Part[] = [];
  let last: string | undefined;
  for (const section of SECTIONS) {
    for (const [name, written] of Object.entries(asMapping(analytic[section]))) {
      const settings = asMapping(written);
      const isInput = section === "feeds" || section === "sources";
      const from = isInput ? [] : asList(settings.from ?? last).map(asText);
      const looksAt =
        section === "steps"
          ? [...asList(settings.with).map(asText), ...calledIn(without(settings, ["summary"]))]
          : [];
      own.push({
        id: idOf(section, name),
        section,
        name,
        type: asText(settings[selectorOf(section)] ?? settings.preset),
        settings,
        from,
        looksAt,
      });
      if (section === "steps" || (isInput && last === undefined)) last = name;
    }
  }
  const named = [...own.flatMap(({ from, looksAt }) => [...from, ...looksAt]), ...placed];
  const borrowed = shelf
    .filter(({ name }) => named.includes(name) && !partNamed(own, name))
    .map(({ kind, name, type }): Part => {
      const section = kind === "feeds" ? "feeds" : "sources";
      return { id: idOf(section, name), section, name, type: type ?? "", from: [], looksAt: [] };
    });
  return SECTIONS.flatMap((section) =>
    [...own, ...borrowed].filter((part) => part.section === section),
  );
}

/** The input or step of this name. */
export const partNamed = (parts: Part[], name?: string) =>
  parts.find((part) => part.name === name && part.section !== "outputs");

/** The part, and all that its rows reach or that look at them. */
export function downstream(parts: Part[], start: Part): Set<Part> {
  const found = new Set([start]);
  for (const { name, section } of found) {
    if (section === "outputs") continue;
    for (const part of parts) if ([...part.from, ...part.looksAt].includes(name)) found.add(part);
  }
  return found;
}

export const componentOf = (catalog: Catalog, { section, type, settings }: Part) =>
  componentFor(catalog, section, type, settings);

const ORDER = ["summary", "schedule", "start", "aliases", ...SECTIONS, "tests"];

/** With a part set, or with undefined, taken out. A new section goes where readers expect it. */
export function withPart(
  analytic: Settings,
  section: Section,
  name: string,
  settings: Settings | undefined,
): Settings {
  const slots = section in analytic ? {} : Object.fromEntries(ORDER.map((key) => [key, undefined]));
  return changed(
    { ...slots, ...analytic },
    { [section]: unlessEmpty(changed(asMapping(analytic[section]), { [name]: settings })) },
  );
}

const short = (names: string[]) => (names.length > 1 ? names : names[0]);

/** With each `from` written out, so that a change of order rewires nothing. */
export function spelledOut(analytic: Settings): Settings {
  return partsOf(analytic, []).reduce(
    (all, { section, name, settings, from }) =>
      settings && from.length && !settings.from
        ? withPart(all, section, name, changed(settings, { from: short(from) }))
        : all,
    analytic,
  );
}

function rewired(
  analytic: Settings,
  rewire: (part: Part, settings: Settings) => Settings,
): Settings {
  const whole = spelledOut(analytic);
  return partsOf(whole, []).reduce(
    (all, part) => withPart(all, part.section, part.name, rewire(part, part.settings ?? {})),
    whole,
  );
}

/** Those that took its rows take the rows that it took. */
export function removed(analytic: Settings, gone: Part): Settings {
  const mended = rewired(analytic, ({ section, from }, settings) => {
    if (gone.section === "outputs") return settings;
    const left = [...new Set(from.flatMap((name) => (name === gone.name ? gone.from : name)))];
    return changed(settings, {
      ...(from.includes(gone.name) && { from: section === "outputs" ? left[0] : short(left) }),
      ...(settings.with === gone.name && { with: undefined }),
    });
  });
  return withPart(mended, gone.section, gone.name, undefined);
}

const mapValues = (mapping: unknown, change: (value: unknown) => unknown) =>
  Object.fromEntries(Object.entries(asMapping(mapping)).map(([key, each]) => [key, change(each)]));

export function renamed(analytic: Settings, { section, name: old }: Part, name: string): Settings {
  const swap = (each: unknown): unknown =>
    Array.isArray(each) ? each.map(swap) : each === old ? name : each;
  const inCalls = (value: unknown): unknown => {
    if (typeof value === "string")
      return value.replace(CALL, (all, call, quoted, bare) =>
        (quoted ?? bare) === old ? call + name : all,
      );
    return calledIn(value).length ? mapValues(value, inCalls) : value;
  };
  const all = rewired(analytic, (part, settings) => {
    if (section === "outputs") return settings;
    const called = part.section === "steps" ? asMapping(inCalls(settings)) : settings;
    return changed(called, { from: swap(settings.from), with: swap(settings.with) });
  });
  const rekeyed = (mapping: unknown) =>
    Object.fromEntries(Object.entries(asMapping(mapping)).map(([key, each]) => [swap(key), each]));
  // A test sends to feeds, and expects of outputs.
  const verb = section === "outputs" ? "expect" : "send";
  const inTest = (actions: unknown) =>
    asList(actions).map((action) =>
      isMapping(action) && verb in action ? { ...action, [verb]: rekeyed(action[verb]) } : action,
    );
  return changed(all, {
    [section]: rekeyed(all[section]),
    tests: all.tests && mapValues(all.tests, inTest),
  });
}

/** The analytic that most users begin with. */
export const fenceAlerts = (feed: string, fences: string): Settings => ({
  // A van that is parked in a fence may not report for hours.
  start: "last_known",
  steps: { visits: { tool: "geofence", from: feed, with: fences } },
  outputs: {
    alerts: { type: "alert", from: "visits" },
    events: {
      type: "layer",
      from: "visits",
      name: `${feed}_${fences}_events`.replace(/[^\w-]/g, "_").replace(/^[_-]+/, ""),
    },
  },
});

/** Which of an input's settings each step of the wizard asks for. */
import type { Problem } from "../../api/client";
import type { Component } from "../../api/resources";
import { picked, type Setting, settingsOfComponent } from "../../forms/shape";
import type { Settings } from "../../forms/values";
import type { Editing } from "../../items/useEditing";

export const STEPS = ["Connection", "Schema", "Key fields", "Interval", "Save"] as const;
type Step = (typeof STEPS)[number];

export const KEY_GROUPS = {
  Identity: { first: ["track", "id"], more: [] },
  Location: {
    first: ["x", "y", "geometry", "crs"],
    more: ["z", "radius", "degrees", "axis_order", "has_fix"],
  },
  Time: { first: ["time", "end_time", "time_format", "time_zone"], more: ["max_future"] },
};
const KEYS = Object.values(KEY_GROUPS).flatMap(({ first, more }) => [...first, ...more]);
const INTERVALS = ["every", "refresh", "new_rows_only"];
const TIMING = ["period", "snapshot", "overlap", "start", "grace", "retain", "max_backlog"];

export function stepOf({ key, part }: Pick<Setting, "key" | "part">): Step {
  if (key === "summary") return "Save";
  if (KEYS.includes(key)) return "Key fields";
  if (part === "reading") return "Schema";
  return [...INTERVALS, ...TIMING].includes(key) ? "Interval" : "Connection";
}

export function settingsAt(step: Step, component: Component): Setting[] {
  const own = settingsOfComponent(component).filter((setting) => stepOf(setting) === step);
  return step === "Interval" ? arranged(own, INTERVALS, TIMING) : own;
}

export const arranged = (settings: Setting[], first: string[], more: string[]) =>
  picked(settings, [...first, ...more]).map((setting) => ({
    ...setting,
    isEssential: first.includes(setting.key),
  }));

export interface StepProps {
  editing: Editing;
  component: Component;
  /** The settings that this step asks for. */
  settings: Setting[];
  /** The item's settings as they stand. */
  value: Settings;
  /** Those of them that its preset has. */
  given: Settings;
  problems: Problem[];
}

import type { Models } from "../../api/client";
import { formatDuration } from "../../ui";

export type Layer = Omit<Models["LayerSummary"], "extent" | "time_extent"> & {
  time_extent: string[] | null;
};

export function keeping({ keep, retain_s }: Layer) {
  const what = keep === "latest" ? "Each track's latest row" : "Every row";
  return retain_s ? `${what}, for ${formatDuration(retain_s)}` : what;
}

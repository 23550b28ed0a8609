import { useQuery } from "@tanstack/react-query";
import { api, type Models, reply } from "../../api/client";
import { inTime } from "../../api/queries";
import { formatDuration, humanize, type Tone } from "../../ui";

const MOST_EVENTS = 100;

/** `seen` is when it was news. */
export type LiveEvent = Models["LiveEvent"] & { seen: number };

interface EventLog {
  cursor: string;
  events: LiveEvent[];
}

export function useEvents() {
  return useQuery({
    queryKey: ["live", "events"],
    async queryFn({ client, queryKey, signal }): Promise<EventLog> {
      const before = client.getQueryData<EventLog>(queryKey);
      const query = { cursor: before?.cursor ?? "", limit: MOST_EVENTS };
      const news = await reply(
        api.GET("/api/live/events", { params: { query }, signal: inTime(signal) }),
      );
      const known = new Set(before?.events.map(({ id }) => id));
      const fresh = news.events
        .filter(({ id }) => !known.has(id))
        .map((event) => ({ ...event, seen: before ? Date.now() : Date.parse(event.time) }));
      if (before && !fresh.length) return { ...before, cursor: news.cursor };
      return {
        cursor: news.cursor,
        events: [...fresh, ...(before?.events ?? [])].slice(0, MOST_EVENTS),
      };
    },
    refetchInterval: 1000,
    structuralSharing: false,
    gcTime: 0,
  });
}

export function useIncidents(track?: string) {
  return useQuery({
    queryKey: ["live", "incidents", track],
    queryFn: ({ signal }) =>
      reply(
        api.GET("/api/live/incidents", {
          params: { query: { track, limit: 1000 } },
          signal: inTime(signal),
        }),
      ),
    refetchInterval: 2000,
    gcTime: 0,
  });
}

/** What happened, in the words that follow the track's name. */
export function describe({ kind, event, cause, step, fence, duration_s }: LiveEvent): {
  text: string;
  tone: Tone;
} {
  const lasted = duration_s ? ` after ${formatDuration(duration_s)}` : "";
  switch (event) {
    case "enter":
      return { text: `entered ${fence}`, tone: "info" };
    case "exit":
      return { text: `left ${fence}${lasted}`, tone: "neutral" };
    case "cross":
      return { text: `crossed a border of ${fence}`, tone: "info" };
    case "found":
      return { text: `was found in ${fence}`, tone: "info" };
    case "lost":
      return {
        text:
          cause === "expired"
            ? `fell silent in ${fence}`
            : `is no longer in ${fence}, which changed`,
        tone: "neutral",
      };
    case "dwell":
      return { text: `is still in ${fence}${lasted}`, tone: "warn" };
    case "started":
      return kind === "gap"
        ? { text: "fell silent", tone: "warn" }
        : { text: `· ${humanize(step)} started`, tone: "bad" };
    case "ended":
      return {
        text: kind === "gap" ? `is back${lasted}` : `· ${humanize(step)} ended${lasted}`,
        tone: "good",
      };
  }
}

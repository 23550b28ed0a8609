import { type Part, partNamed } from "./analytic";

export const NODE = { width: 184, height: 68 };

/** Where each part goes: a rank after all that it takes, and across near those. */
export function layout(parts: Part[], isUpright: boolean): Map<Part, { x: number; y: number }> {
  const parentsOf = (part: Part) =>
    [...part.from, ...part.looksAt].flatMap((name) => partNamed(parts, name) ?? []);
  const ranks = new Map<Part, number>();
  function rankOf(part: Part): number {
    if (!ranks.has(part)) {
      // Set first, so that a circle ends.
      ranks.set(part, 0);
      const least = part.section === "steps" || part.section === "outputs" ? 1 : 0;
      ranks.set(part, Math.max(least, ...parentsOf(part).map((parent) => rankOf(parent) + 1)));
    }
    return ranks.get(part) ?? 0;
  }
  parts.forEach(rankOf);
  // An input stands just before its first use, so that its edge passes behind no other node.
  for (const part of parts.filter((each) => !rankOf(each))) {
    const uses = parts.filter((each) => parentsOf(each).includes(part)).map(rankOf);
    if (uses.length) ranks.set(part, Math.min(...uses) - 1);
  }

  const lanes = new Map<Part, number>();
  const taken = new Set<string>();
  const isInput = (part: Part) => Number(!parentsOf(part).length);
  for (const part of parts.toSorted(
    (one, other) => rankOf(one) - rankOf(other) || isInput(one) - isInput(other),
  )) {
    const [parent] = parentsOf(part);
    const first = parent ? Math.min(rankOf(parent) + 1, rankOf(part)) : rankOf(part);
    const passed = Array.from({ length: rankOf(part) - first + 1 }, (_, step) => first + step);
    let lane = (parent && lanes.get(parent)) ?? 0;
    while (passed.some((rank) => taken.has(`${rank}/${lane}`))) lane++;
    for (const rank of passed) taken.add(`${rank}/${lane}`);
    lanes.set(part, lane);
  }

  return new Map(
    parts.map((part) => {
      const [along, across] = [rankOf(part), lanes.get(part) ?? 0];
      const place = isUpright
        ? { x: across * (NODE.width + 16), y: along * (NODE.height + 36) }
        : { x: along * (NODE.width + 48), y: across * (NODE.height + 28) };
      return [part, place];
    }),
  );
}

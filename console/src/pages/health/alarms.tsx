import type { Models } from "../../api/client";
import { formatAgo, humanize, Prose } from "../../ui";
import { type Item, ItemLinks } from "./Tables";

export type Status = Models["Status"];
type Alarm = Models["AlarmStatus"];

/** An alarm and the items that have it. One of the server's own has none. */
interface Raised {
  key: string;
  alarm: Alarm;
  items: Item[];
}

const GRAVEST = ["analytic_down", "cluster_down", "feed_down", "disk_full"];
const rank = ({ alarm }: Raised) => [...GRAVEST, alarm.trouble].indexOf(alarm.trouble);

/** Each alarm once, however many analytics share its feed or source, or its cause. */
export function alarmsOf({ items, alarms }: Status): Raised[] {
  const found = new Map<string, Raised>();
  const add = (key: string, alarm: Alarm, item?: Item) => {
    const raised = found.get(key) ?? { key, alarm, items: [] };
    // A feed that tells of its own trouble comes first, and speaks for its analytics.
    if (item && raised.items[0]?.kind !== "feeds") raised.items.push(item);
    found.set(key, raised);
  };
  for (const alarm of alarms) add(`server/${alarm.trouble}/${alarm.item}`, alarm);
  for (const item of items)
    for (const alarm of item.alarms) {
      const isShared = item.kind === "feeds" || item.uses.includes(alarm.item);
      const what = `${alarm.trouble}/${alarm.item}`;
      add(isShared ? `shared/${what}` : `own/${what}/${alarm.cause}`, alarm, item);
    }
  return [...found.values()].sort((a, b) => rank(a) - rank(b));
}

export function AlarmLine({ raised, isBrief }: { raised: Raised; isBrief?: boolean }) {
  const { trouble, item, cause, since } = raised.alarm;
  const title = `${humanize(trouble)}${item && ` (${item})`}, ${formatAgo(since)}`;
  return (
    <>
      {!raised.items.length && <strong>Server</strong>}
      <ItemLinks items={raised.items} />
      {" · "}
      <Prose text={isBrief ? title : `${title}: ${cause}`} />
    </>
  );
}

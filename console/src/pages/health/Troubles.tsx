import { sentenceOf } from "../../api/client";
import { formatAgo, formatDuration, humanize, Notice, Prose, plural, type Tone } from "../../ui";
import { type Item, ItemLink, type Items } from "./Tables";

const FAR_BEHIND_S = 30;

function troublesOf(item: Item): [Tone, string][] {
  const { problem, alarms, warnings, outputs, feeds, lag_s } = item;
  // A workspace feed tells of its own trouble, so its analytics need not.
  const own = alarms.filter(
    (alarm) => alarm.trouble === "refresh_failed" || !item.uses.includes(alarm.item),
  );
  const isTold = (name: string) => alarms.some((alarm) => alarm.item === name);
  const found: [Tone, string | false | null][] = [
    ["bad", problem && sentenceOf(problem)],
    ...own.map(({ trouble, item, cause, since }): [Tone, string] => [
      "bad",
      `${humanize(trouble)}${item && ` (${item})`}, ${formatAgo(since)}: ${cause}`,
    ]),
    ...Object.entries(feeds).map(([name, { connection, cause }]): [Tone, string | false] => [
      "warn",
      connection === "down" &&
        !isTold(name) &&
        !item.uses.includes(name) &&
        `Not connected. ${cause ?? ""}`,
    ]),
    ...Object.entries(outputs).map(([name, { refused, queued, cause }]): [Tone, string | false] => [
      "warn",
      !isTold(name) &&
        (refused > 0 || (queued > 0 && cause !== null)) &&
        `${plural(refused || queued, "row")} did not reach ${name}.`,
    ]),
    [
      "warn",
      lag_s !== null && lag_s > FAR_BEHIND_S && `It is ${formatDuration(lag_s)} behind its feeds.`,
    ],
    ...warnings.map((text): [Tone, string | false] => [
      "warn",
      !own.some(({ item, cause }) => text.startsWith(`${item}:`) && text.endsWith(cause)) && text,
    ]),
  ];
  return found.filter((each): each is [Tone, string] => Boolean(each[1]));
}

/** All that needs someone's attention, the worst first. */
export function Troubles({ items }: Items) {
  const all = items
    .flatMap((item) => troublesOf(item).map(([tone, text], at) => ({ item, tone, text, at })))
    .sort((a, b) => a.tone.localeCompare(b.tone));
  return (
    <section className="stack tight" aria-label="Alarms">
      {!all.length && <Notice tone="good">There are no alarms.</Notice>}
      {all.map(({ item, tone, text, at }) => (
        <Notice key={`${item.kind}/${item.name}/${at}`} tone={tone}>
          <ItemLink item={item} /> · <Prose text={text} />
        </Notice>
      ))}
    </section>
  );
}

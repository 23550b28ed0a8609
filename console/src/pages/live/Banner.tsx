import { Link } from "react-router";
import { Notice } from "../../ui";
import { AlarmLine, alarmsOf, type Status } from "../health/alarms";
import type { Item } from "../health/Tables";

const MOST_SHOWN = 2;

const isWatching = ({ type, state, alarms }: Item) =>
  type === "live" &&
  (state === "running" || state === "starting") &&
  !alarms.some(({ trouble }) => trouble === "analytic_down");

/** Why a map that shows no events may not mean that all is well. */
function unwatched(items: Item[]) {
  const watching = items.filter(isWatching);
  if (!items.some(({ feeds }) => Object.keys(feeds).length)) return undefined;
  if (!watching.length) return "Nothing is watching: no live analytic is running.";
  const left = items.filter(
    ({ kind, name, used_by }) =>
      kind === "feeds" && used_by.length && !watching.some(({ uses }) => uses.includes(name)),
  );
  const names = left.map(({ name }) => name).join(", ");
  return names && `Nothing is watching ${names}: no analytic that reads it is running.`;
}

export function Banner({ status }: { status: Status }) {
  const [alarms, warning] = [alarmsOf(status), unwatched(status.items)];
  if (!alarms.length && !warning) return null;
  const more = alarms.length - MOST_SHOWN;
  return (
    <section className="stack tight banner" aria-label="Alarms">
      {warning && <Notice tone="warn">{warning}</Notice>}
      {alarms.length > 0 && (
        <Notice tone="bad">
          {alarms.slice(0, MOST_SHOWN).map((raised) => (
            <p key={raised.key}>
              <AlarmLine raised={raised} isBrief />
            </p>
          ))}
          <Link to="/health">{more > 0 ? `See ${more} more, and why` : "See why"}</Link>
        </Notice>
      )}
    </section>
  );
}

import { Link } from "react-router";
import type { Models } from "../../api/client";
import { useCan } from "../../api/roles";
import { itemPath } from "../../items/names";
import {
  Badge,
  type Column,
  formatAgo,
  formatBytes,
  formatCount,
  formatDuration,
  formatRate,
  StateBadge,
  Table,
} from "../../ui";

export type Item = Models["ItemStatus"];
export interface Items {
  items: Item[];
}

function ItemLink({ item, part }: { item: Item; part?: string }) {
  const name = (
    <>
      <strong>{item.name}</strong>
      {part && ` › ${part}`}
    </>
  );
  return useCan("editor") ? <Link to={itemPath(item.kind, item.name)}>{name}</Link> : name;
}

export const ItemLinks = ({ items }: Items) =>
  items.map((item, at) => (
    <span key={`${item.kind}/${item.name}`}>
      {at > 0 && ", "}
      <ItemLink item={item} />
    </span>
  ));

/** A number that should be zero. */
const Flagged = ({ count = 0 }: { count?: number }) =>
  count ? <Badge tone="warn">{formatCount(count)}</Badge> : <span className="muted">0</span>;

function Section<Row>({
  title,
  rows,
  columns,
}: {
  title: string;
  rows: Row[];
  columns: Column<Row>[];
}) {
  if (!rows.length) return null;
  return (
    <section className="stack tight">
      <h2>{title}</h2>
      <Table label={title} rows={rows} columns={columns} />
    </section>
  );
}

export function Feeds({ items }: Items) {
  const rows = items.flatMap((item) =>
    Object.entries(item.feeds)
      .filter(([name]) => !item.uses.includes(name))
      .map(([name, feed]) => ({ item, part: item.kind === "feeds" ? undefined : name, ...feed })),
  );
  return (
    <Section
      title="Feeds"
      rows={rows}
      columns={[
        { title: "Feed", cell: ({ item, part }) => <ItemLink item={item} part={part} /> },
        {
          title: "Connection",
          cell: ({ connection, cause }) => (
            <>
              <StateBadge state={connection} />
              <p className="muted small cause">{cause}</p>
            </>
          ),
        },
        {
          title: "Last row",
          className: "wide-only",
          cell: ({ last_row }) => (last_row ? formatAgo(last_row) : "None yet"),
        },
        { title: "Rate", className: "number", cell: ({ rate }) => formatRate(rate) },
        {
          title: "Accepted",
          className: "number wide-only",
          cell: ({ accepted }) => formatCount(accepted),
        },
        {
          title: "Rejected",
          className: "number wide-only",
          cell: ({ rejected }) => <Flagged count={rejected} />,
        },
        {
          title: "On disk",
          className: "number wide-only",
          cell: ({ kept_bytes }) => formatBytes(kept_bytes),
        },
      ]}
    />
  );
}

export function Analytics({ items }: Items) {
  const counted = (title: string, key: keyof Models["CountsStatus"]): Column<Item> => ({
    title,
    className: "number wide-only",
    cell: ({ counts }) =>
      counts &&
      (key === "rejected" || key === "too_late" ? (
        <Flagged count={counts[key]} />
      ) : (
        formatCount(counts[key])
      )),
  });
  return (
    <Section
      title="Analytics"
      rows={items.filter(({ kind }) => kind === "analytics")}
      columns={[
        { title: "Analytic", cell: (item) => <ItemLink item={item} /> },
        {
          title: "State",
          cell: ({ state, next_run, restarts }) => (
            <div className="row">
              <StateBadge state={state} />
              {next_run && <span className="muted small">next run {formatAgo(next_run)}</span>}
              {restarts > 0 && <span className="muted small">restarts: {restarts}</span>}
            </div>
          ),
        },
        {
          title: "Lag",
          className: "number",
          cell: ({ lag_s }) => lag_s !== null && formatDuration(lag_s),
        },
        counted("Read this run", "read"),
        counted("Late in all", "late"),
        counted("Too late in all", "too_late"),
        counted("No position this run", "without_position"),
        counted("Rejected in all", "rejected"),
        counted("Written this run", "written"),
      ]}
    />
  );
}

export function Shards({ items }: Items) {
  return (
    <Section
      title="Shards"
      rows={items.flatMap((item) => item.shards.map((shard) => ({ item, ...shard })))}
      columns={[
        { title: "Analytic", cell: ({ item }) => <ItemLink item={item} /> },
        { title: "Worker", cell: ({ worker }) => worker },
        { title: "Tracks", className: "number", cell: ({ tracks }) => formatCount(tracks) },
        { title: "Rows", className: "number wide-only", cell: ({ rows }) => formatCount(rows) },
        {
          title: "Busy",
          className: "number wide-only",
          cell: ({ busy_s }) => formatDuration(busy_s),
        },
        {
          title: "Memory",
          className: "number",
          cell: ({ memory_bytes }) => formatBytes(memory_bytes),
        },
      ]}
    />
  );
}

export function Outputs({ items }: Items) {
  return (
    <Section
      title="Output queues"
      rows={items.flatMap((item) =>
        Object.entries(item.outputs).map(([part, output]) => ({ item, part, ...output })),
      )}
      columns={[
        {
          title: "Output",
          cell: ({ item, part, cause }) => (
            <>
              <ItemLink item={item} part={part} />
              <p className="field-error cause">{cause}</p>
            </>
          ),
        },
        { title: "Rate", className: "number wide-only", cell: ({ rate }) => formatRate(rate) },
        { title: "Rows", className: "number wide-only", cell: ({ rows }) => formatCount(rows) },
        { title: "Queued", className: "number", cell: ({ queued }) => formatCount(queued) },
        {
          title: "Undelivered",
          className: "number",
          cell: ({ refused }) => <Flagged count={refused} />,
        },
      ]}
    />
  );
}

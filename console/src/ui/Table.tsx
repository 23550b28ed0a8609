import type { ReactNode } from "react";
import { formatValue } from "./format";

export interface Column<Row> {
  title: string;
  cell: (row: Row) => ReactNode;
  /** `number` aligns right, and `wide-only` leaves the column out on a narrow screen. */
  className?: string;
  /** For a column of buttons: only screen readers get the title. */
  untitled?: boolean;
}

interface TableProps<Row> {
  label: string;
  columns: Column<Row>[];
  rows: readonly Row[];
  rowKey?: (row: Row) => string | number;
  dense?: boolean;
}

export function Table<Row>({ label, columns, rows, rowKey, dense }: TableProps<Row>) {
  return (
    <div className={dense ? "table dense" : "table"}>
      <table aria-label={label}>
        <thead>
          <tr>
            {columns.map(({ title, className, untitled }) => (
              <th key={title} scope="col" className={className}>
                {untitled ? <span className="unseen">{title}</span> : title}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row, at) => (
            <tr key={rowKey?.(row) ?? at}>
              {columns.map(({ title, className, cell }) => (
                <td key={title} className={className}>
                  {cell(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

type Values = Record<string, unknown>;

/** Users' rows. With no `fields`, it shows all that they have. */
export function RowsTable({
  label,
  rows,
  fields,
}: {
  label: string;
  rows: readonly Values[];
  fields?: readonly string[];
}) {
  const names = fields ?? [...new Set(rows.flatMap(Object.keys))];
  const columns = names.map((name) => ({
    title: name,
    className: rows.some((row) => typeof row[name] === "number") ? "number" : undefined,
    cell: (row: Values) => <span title={formatValue(row[name])}>{formatValue(row[name])}</span>,
  }));
  return <Table dense label={label} columns={columns} rows={rows} />;
}

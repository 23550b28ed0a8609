import { Fragment } from "react";
import { formatValue } from "../ui";

/** One row's fields, each beside its value. */
export function FieldList({ fields }: { fields: Record<string, unknown> }) {
  return (
    <dl className="field-list">
      {Object.entries(fields).map(([name, value]) => (
        <Fragment key={name}>
          <dt>{name}</dt>
          <dd>{formatValue(value) || <span className="muted">–</span>}</dd>
        </Fragment>
      ))}
    </dl>
  );
}

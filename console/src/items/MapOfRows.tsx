import { lazy, Suspense } from "react";
import type { Models } from "../api/client";
import { Empty, Loading } from "../ui";
import "./items.css";

const RowsMap = lazy(async () => ({ default: (await import("../map/RowsMap")).RowsMap }));

export type Rows = Models["Rows"];

export function MapOfRows({ rows, label }: { rows?: Rows | null; label: string }) {
  return (
    <div className="map-of-rows">
      {rows?.features.some(({ geometry }) => geometry) ? (
        <Suspense fallback={<Loading />}>
          <RowsMap features={rows as unknown as GeoJSON.FeatureCollection} label={label} />
        </Suspense>
      ) : (
        <Empty title="No positions">Rows that have a position show here.</Empty>
      )}
    </div>
  );
}

const rankOf = ({ roles, is_computed }: Models["FieldInfo"]) =>
  roles.includes("track") ? 0 : is_computed ? 1 : 2;

/** The rows as `RowsTable` takes them. What steps have added is put where it is seen. */
export const tableOf = (rows: Rows) => ({
  rows: rows.features.map(({ properties }) => properties),
  fields: rows.fields.toSorted((one, other) => rankOf(one) - rankOf(other)).map(({ name }) => name),
});

import type { FeatureCollection } from "geojson";
import { Scan, X } from "lucide-react";
import type { Map as MapLibre } from "maplibre-gl";
import { useEffect, useMemo, useRef, useState } from "react";
import { IconButton } from "../ui";
import { FieldList } from "./FieldList";
import { positionsOf } from "./geometry";
import { collection, type Paint, shapePaint, showAll, useFeatures } from "./layers";
import { MapView } from "./MapView";

const REACH_PX = 4;
const paint: Paint = ({ accent }) => shapePaint(accent);

/** Rows on a map that fills its parent. A click on one shows its fields. */
export function RowsMap({ features, label }: { features: FeatureCollection; label: string }) {
  const [map, setMap] = useState<MapLibre>();
  return (
    <MapView label={label} onReady={setMap}>
      {map && <Rows map={map} rows={features.features} />}
    </MapView>
  );
}

function Rows({ map, rows }: { map: MapLibre; rows: FeatureCollection["features"] }) {
  const [fields, setFields] = useState<Record<string, unknown> | null>();
  const shapes = useMemo(
    () =>
      collection(
        rows.map((row, at) => ({ ...row, properties: { at } })).filter((row) => row.geometry),
      ),
    [rows],
  );
  useFeatures(map, "rows", shapes, paint);
  const positions = useMemo(() => rows.flatMap((row) => positionsOf(row.geometry)), [rows]);

  // The view follows the rows until the user moves it, but does not twitch as they come in.
  const view = useRef<"unset" | "fitted" | "theirs">("unset");
  useEffect(() => {
    const moving = map.on("movestart", (event) => {
      if (event.originalEvent) view.current = "theirs";
    });
    return moving.unsubscribe;
  }, [map]);
  useEffect(() => {
    const seen = map.getBounds();
    const isLost = () => !positions.some(([lon = 0, lat = 0]) => seen.contains([lon, lat]));
    if (positions.length && (view.current === "unset" || (view.current === "fitted" && isLost()))) {
      showAll(map, positions);
      view.current = "fitted";
    }
  }, [map, positions]);

  useEffect(() => {
    const clicking = map.on("click", ({ point: { x, y } }) => {
      const hits = map.queryRenderedFeatures([
        [x - REACH_PX, y - REACH_PX],
        [x + REACH_PX, y + REACH_PX],
      ]);
      setFields(rows[hits.find((hit) => hit.source === "rows")?.properties.at]?.properties);
    });
    return clicking.unsubscribe;
  }, [map, rows]);

  return (
    <>
      <div className="map-start map-tools">
        {positions.length ? (
          <IconButton
            variant="plain"
            icon={Scan}
            label="Show all rows"
            onClick={() => showAll(map, positions)}
          />
        ) : (
          <p className="map-note">No row has a position</p>
        )}
      </div>
      {fields && (
        <section className="map-card row nowrap" aria-label="The row's fields">
          <FieldList fields={fields} />
          <IconButton icon={X} label="Close" onClick={() => setFields(null)} />
        </section>
      )}
    </>
  );
}

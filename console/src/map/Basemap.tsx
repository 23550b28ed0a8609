import { Map as MapIcon, SlidersHorizontal } from "lucide-react";
import type { Map as MapLibre } from "maplibre-gl";
import { type FormEvent, useEffect, useState } from "react";
import { Button, Dialog, Field, IconButton, toast } from "../ui";
import { useColors } from "./colors";
import { removeSource } from "./layers";
import { useStored } from "./stored";

const STREETS = { tiles: "https://tile.openstreetmap.org/{z}/{x}/{y}.png" };
const TEMPLATE = /^https?:\/\/\S*(\{z\}|\{quadkey\}|\{bbox-epsg-3857\})\S*$/;

interface Own {
  tiles: string;
  credit: string;
}

/** Off until the user asks, since it tells another server where they are looking. */
export function Basemap({ map }: { map: MapLibre }) {
  const [isOn, setOn] = useStored(localStorage, "wakeline.basemap.on", false);
  const [own, setOwn] = useStored<Own | null>(localStorage, "wakeline.basemap.own", null);
  const [isChoosing, setChoosing] = useState(false);
  const { isDark } = useColors();
  const { tiles } = own ?? STREETS;

  useEffect(() => {
    if (!isOn) return;
    const paint = { "raster-saturation": -0.5, "raster-brightness-max": isDark ? 0.45 : 1 };
    const layer = { id: "tiles", source: "tiles", type: "raster", paint } as const;
    map.addSource("tiles", { type: "raster", tiles: [tiles], tileSize: 256, maxzoom: 19 });
    map.addLayer(layer, "basemap");
    const failing = map.on("error", (event) => {
      if (!("sourceId" in event) || event.sourceId !== "tiles") return;
      toast(`The basemap cannot be loaded from ${tiles.split("/")[2]}.`, "warn");
      failing.unsubscribe();
    });
    return () => {
      failing.unsubscribe();
      removeSource(map, "tiles", [layer]);
    };
  }, [map, isOn, tiles, isDark]);

  function choose(chosen: Own | null) {
    setOwn(chosen);
    setOn(chosen !== null);
    setChoosing(false);
  }

  return (
    <>
      <div className="map-basemap map-tools">
        <Button
          icon={MapIcon}
          aria-pressed={isOn}
          title={`Loads map tiles from ${tiles.split("/")[2]}`}
          onClick={() => setOn(!isOn)}
        >
          {own ? "Basemap" : "Streets"}
        </Button>
        <IconButton
          variant="plain"
          icon={SlidersHorizontal}
          label="Use your own basemap"
          onClick={() => setChoosing(true)}
        />
      </div>
      {isOn && (
        <p className="map-credit">
          {own?.credit ?? (
            <a href="https://www.openstreetmap.org/copyright" target="_blank" rel="noreferrer">
              © OpenStreetMap contributors
            </a>
          )}
        </p>
      )}
      {isChoosing && <OwnBasemap own={own} onChoose={choose} onClose={() => setChoosing(false)} />}
    </>
  );
}

interface OwnBasemapProps {
  own: Own | null;
  onChoose: (own: Own | null) => void;
  onClose: () => void;
}

function OwnBasemap({ own, onChoose, onClose }: OwnBasemapProps) {
  const [tiles, setTiles] = useState(own?.tiles ?? "");
  const [credit, setCredit] = useState(own?.credit ?? "");
  const [error, setError] = useState("");
  function submit(event: FormEvent) {
    event.preventDefault();
    event.stopPropagation();
    if (TEMPLATE.test(tiles.trim())) onChoose({ tiles: tiles.trim(), credit });
    else setError("This must start with https:// or http://, and have {z}, {x} and {y} in it.");
  }
  return (
    <Dialog title="Your own basemap" onClose={onClose}>
      <form className="stack" onSubmit={submit}>
        <Field
          label="Tile address"
          error={error}
          help="Image tiles, such as https://maps.example.org/{z}/{x}/{y}.png. For an ArcGIS map service, add /tile/{z}/{y}/{x} to its address. It is kept in this browser."
        >
          {(control) => (
            <input {...control} value={tiles} onChange={(e) => setTiles(e.target.value)} />
          )}
        </Field>
        <Field label="Credit" help="Shown on the map, as its provider may ask.">
          {(control) => (
            <input {...control} value={credit} onChange={(e) => setCredit(e.target.value)} />
          )}
        </Field>
        <div className="row end">
          {own && <Button onClick={() => onChoose(null)}>Forget it</Button>}
          <Button variant="primary" type="submit">
            Use this basemap
          </Button>
        </div>
      </form>
    </Dialog>
  );
}

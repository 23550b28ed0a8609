import { useQuery } from "@tanstack/react-query";
import type { FeatureCollection } from "geojson";
import type { Map as MapLibre } from "maplibre-gl";
import { feature } from "topojson-client";
import countries from "world-atlas/countries-50m.json?url";
import { polygonsOf, unwrappedPolygon } from "./geometry";
import { collection, type Paint, useFeatures } from "./layers";

const paint: Paint = ({ land, coast }) => [
  { type: "fill", paint: { "fill-color": land, "fill-antialias": false } },
  // Close up, the coast is kilometres off, and a sharp line would say otherwise.
  { type: "line", maxzoom: 10, paint: { "line-color": coast, "line-width": 0.75 } },
];

async function load() {
  const topology = await (await fetch(countries)).json();
  const { features } = feature(
    topology,
    topology.objects.countries,
  ) as unknown as FeatureCollection;
  // The atlas is on a sphere, where Russia and Fiji simply go on across the antimeridian.
  return collection(
    features.map(({ geometry }) => ({
      type: "Feature",
      properties: null,
      geometry: {
        type: "MultiPolygon",
        coordinates: polygonsOf(geometry).map((rings) => unwrappedPolygon(rings, false)),
      },
    })),
  );
}

/** The world's countries, which come with the console. */
export function Outline({ map }: { map: MapLibre }) {
  const { data } = useQuery({ queryKey: ["outline"], queryFn: load, staleTime: Infinity });
  useFeatures(map, "countries", data, paint, "outline");
  return null;
}

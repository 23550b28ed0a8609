import type { Geometry, Position } from "geojson";

type Bounds = [west: number, south: number, east: number, north: number];
export type Point = [lon: number, lat: number];

const MOST_LATITUDE = 85.05;

/** The same meridian, written as near to another longitude as it can be. */
export const near = (lon: number, other: number) => lon - Math.round((lon - other) / 360) * 360;

/** A path with no jump at the antimeridian: its longitudes run on past 180. */
export function unwrapped(path: Position[], start?: number, spansWorld = true): Point[] {
  let last = start;
  return path.map(([lon = 0, lat = 0], at) => {
    // An edge from -180 to 180 goes all the way round.
    const step = lon - (path[at - 1]?.[0] ?? lon);
    const isWhole = spansWorld && Math.abs(step) === 360;
    last = last === undefined ? lon : isWhole ? last + step : near(lon, last);
    return [last, lat];
  });
}

export function unwrappedPolygon([shell = [], ...holes]: Position[][], spansWorld = true) {
  const ring = unwrapped(shell, undefined, spansWorld);
  const [first, last] = [ring[0], ring.at(-1)];
  if (first && last && Math.abs(first[0] - last[0]) > 180) {
    const pole = Math.sign(first[1]) * 90;
    ring.push([last[0], pole], [first[0], pole], first);
  }
  const middle = centreOf(boundsOf(ring))?.[0];
  return [ring, ...holes.map((hole) => unwrapped(hole, middle, spansWorld))];
}

export function polygonsOf(geometry: Geometry): Position[][][] {
  if (geometry.type === "Polygon") return [geometry.coordinates];
  return geometry.type === "MultiPolygon" ? geometry.coordinates : [];
}

export function positionsOf(geometry: Geometry | null): Position[] {
  if (!geometry) return [];
  if (geometry.type === "GeometryCollection") return geometry.geometries.flatMap(positionsOf);
  const walk = (part: unknown[]): Position[] =>
    Array.isArray(part[0]) ? (part as unknown[][]).flatMap(walk) : [part as Position];
  return walk(geometry.coordinates).filter((position) => position.length > 1);
}

/** The narrower of the box that has Greenwich in its middle, and the one that has the Pacific. */
export function boundsOf(positions: Position[]): Bounds | undefined {
  const around = (middle?: number) =>
    positions.reduce<Bounds>(
      ([west, south, east, north], [given = 0, lat = 0]) => {
        const lon = middle === undefined ? given : near(given, middle);
        return [
          Math.min(west, lon),
          Math.min(south, lat),
          Math.max(east, lon),
          Math.max(north, lat),
        ];
      },
      [Infinity, Infinity, -Infinity, -Infinity],
    );
  if (!positions.length) return undefined;
  const [plain, pacific] = [around(), around(180)];
  const width = (box: Bounds) => box[2] - box[0];
  return width(pacific) > 0 && width(pacific) < width(plain) - 1 ? pacific : plain;
}

export const centreOf = (box?: Bounds): Point | undefined =>
  box && [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2];

export const onMap = (lat: number) => Math.max(-MOST_LATITUDE, Math.min(MOST_LATITUDE, lat));

/** Web Mercator, from 0 to 1. */
export const mercatorX = (lon: number) => lon / 360 + 0.5;
export const mercatorY = (lat: number) =>
  0.5 - Math.atanh(Math.sin((onMap(lat) * Math.PI) / 180)) / (2 * Math.PI);

interface Pixel {
  x: number;
  y: number;
}

/** The one nearest to a place on the screen, if any is within reach. */
export function nearest<T extends Pixel>(all: T[], { x, y }: Pixel, reach: number) {
  let [found, least]: [T | undefined, number] = [undefined, reach];
  for (const each of all) {
    const distance = Math.hypot(each.x - x, each.y - y);
    if (distance < least) [found, least] = [each, distance];
  }
  return found;
}

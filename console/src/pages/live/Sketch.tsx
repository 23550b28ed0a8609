import type { Feature } from "geojson";
import type { Map as MapLibre, MapMouseEvent, MapTouchEvent } from "maplibre-gl";
import { useEffect, useEffectEvent, useMemo, useRef } from "react";
import { near, nearest, type Point } from "../../map/geometry";
import { collection, type Paint, shapePaint, useFeatures } from "../../map/layers";
import { type Draft, undone } from "./fences";

const REACH_PX = 11;
const MOST_UNDONE = 30;

/** A corner, or the middle of an edge, where a new corner would get the number `at`. */
interface Handle {
  part: number;
  ring: number;
  at: number;
  isCorner: boolean;
  position: Point;
}

const outlinePaint: Paint = ({ fence }) => shapePaint(fence).slice(0, 2);
const handlePaint: Paint = ({ fence, surface }) => [
  {
    type: "circle",
    paint: {
      "circle-radius": ["case", ["get", "isCorner"], 5, 3],
      "circle-color": ["case", ["get", "isCorner"], surface, fence],
      "circle-stroke-color": fence,
      "circle-stroke-width": ["case", ["get", "isCorner"], 2, 0],
    },
  },
];

interface SketchProps {
  map: MapLibre;
  draft: Draft;
  onChange: (change: (draft: Draft) => Draft) => void;
}

/** Draws and reshapes a fence, by pointer or, at the middle of the map, by keyboard. */
export function Sketch({ map, draft, onChange }: SketchProps) {
  const { parts } = draft;
  const handles = useMemo(() => handlesOf(parts), [parts]);
  const held = useRef<Handle>(undefined);
  useFeatures(
    map,
    "sketch",
    useMemo(() => outlineOf(parts), [parts]),
    outlinePaint,
    "top",
  );
  useFeatures(
    map,
    "handles",
    useMemo(() => collection(handles.map(dotOf)), [handles]),
    handlePaint,
    "top",
  );

  function splice(
    { part, ring, at }: Omit<Handle, "isCorner" | "position">,
    count: number,
    added: Point[],
    isNewStep = true,
  ) {
    onChange((old) => {
      const rings = old.parts[part] ?? [];
      const corners = rings[ring] ?? [];
      const placed = added.map(
        ([lon, lat]): Point => [near(lon, corners[at - 1]?.[0] ?? corners[0]?.[0] ?? lon), lat],
      );
      return {
        ...old,
        parts: old.parts.with(part, rings.with(ring, corners.toSpliced(at, count, ...placed))),
        past: isNewStep ? [...old.past.slice(-MOST_UNDONE), old.parts] : old.past,
      };
    });
  }

  function handleAt(pixel: { x: number; y: number }) {
    const middle = map.getCenter().lng;
    const placed = handles.map((handle) => {
      const { x, y } = map.project([near(handle.position[0], middle), handle.position[1]]);
      return { handle, x, y };
    });
    const corners = placed.filter(({ handle }) => handle.isCorner);
    return (nearest(corners, pixel, REACH_PX) ?? nearest(placed, pixel, REACH_PX))?.handle;
  }

  function grab(handle: Handle) {
    splice(handle, Number(handle.isCorner), [handle.position]);
    held.current = handle;
  }

  function add(position: Point) {
    if (!draft.saved) splice({ part: 0, ring: 0, at: parts[0]?.[0]?.length ?? 0 }, 0, [position]);
  }

  function remove(handle?: Handle) {
    const corners = handle?.isCorner ? (parts[handle.part]?.[handle.ring]?.length ?? 0) : 0;
    if (handle && corners > (draft.saved ? 3 : 0)) splice(handle, 1, []);
  }

  const moveHeld = useEffectEvent((position: Point) => {
    if (held.current) splice(held.current, 1, [position], false);
  });

  const onPointer = useEffectEvent((event: MapMouseEvent | MapTouchEvent) => {
    const handle = held.current ?? handleAt(event.point);
    if (event.type === "contextmenu") remove(handle);
    else if (event.type === "click" && !handle) add(event.lngLat.toArray());
    else if (event.type.endsWith("move")) {
      map.getCanvas().style.cursor = handle ? "move" : draft.saved ? "" : "crosshair";
      moveHeld(event.lngLat.toArray());
    } else if (event.type !== "click" && handle && !(event.originalEvent as MouseEvent).button) {
      event.preventDefault();
      grab(handle);
    }
  });

  const onKey = useEffectEvent((event: KeyboardEvent) => {
    const [middle, wasHeld] = [map.getCenter(), held.current];
    const handle = wasHeld ?? handleAt(map.project(middle));
    const isUndo = event.key === "z" && (event.ctrlKey || event.metaKey);
    if (!isUndo && !["Enter", "Delete", "Backspace"].includes(event.key)) return;
    event.preventDefault();
    held.current = undefined;
    if (isUndo) onChange(undone);
    else if (event.key !== "Enter") remove(handle);
    else if (!handle) add(middle.toArray());
    else if (!wasHeld) grab(handle);
  });

  useEffect(() => {
    const types = [
      "click",
      "contextmenu",
      "mousedown",
      "mousemove",
      "touchstart",
      "touchmove",
    ] as const;
    const listening = types.map((type) => map.on(type, (event) => onPointer(event)));
    listening.push(map.on("move", () => moveHeld(map.getCenter().toArray())));
    const [canvas, ended] = [map.getCanvas(), new AbortController()];
    canvas.addEventListener("keydown", (event) => onKey(event), ended);
    for (const type of ["pointerup", "pointercancel"])
      window.addEventListener(type, () => (held.current = undefined), ended);
    map.doubleClickZoom.disable();
    return () => {
      for (const each of listening) each.unsubscribe();
      ended.abort();
      canvas.style.cursor = "";
      map.doubleClickZoom.enable();
    };
  }, [map]);

  return <div className="crosshair" />;
}

function handlesOf(parts: Draft["parts"]): Handle[] {
  return parts.flatMap((rings, part) =>
    rings.flatMap((corners, ring) =>
      corners.flatMap((position, at) => {
        const [lon, lat] = corners[(at + 1) % corners.length] ?? position;
        const middle: Point = [(position[0] + lon) / 2, (position[1] + lat) / 2];
        const corner = { part, ring, at, isCorner: true, position };
        return corners.length < 3
          ? [corner]
          : [corner, { part, ring, at: at + 1, isCorner: false, position: middle }];
      }),
    ),
  );
}

const dotOf = ({ position, isCorner }: Handle): Feature => ({
  type: "Feature",
  properties: { isCorner },
  geometry: { type: "Point", coordinates: position },
});

/** Its edges are lines of their own, since a shape that has no area yet is not drawn. */
function outlineOf(parts: Draft["parts"]) {
  const closed = parts.map((rings) => rings.map((ring) => [...ring, ...ring.slice(0, 1)]));
  const geometries: Feature["geometry"][] = [
    { type: "MultiPolygon", coordinates: closed },
    { type: "MultiLineString", coordinates: closed.flat() },
  ];
  const drawn = parts.flat(2).length > 1 ? geometries : [];
  return collection(drawn.map((geometry) => ({ type: "Feature", properties: null, geometry })));
}

summary: Turns the positions of made-up ships into port calls, and into each port's use by day.

sources:
  ships: {type: file, path: ships.csv, track: mmsi, time: time, x: lon, y: lat}
  ports: {type: file, path: ports.csv, id: name, x: lon, y: lat, radius: 2 km}

steps:
  # A ship that only sails past makes no call.
  events: {tool: geofence, with: ports, confirm_after: 45 min, exit_margin: 200 m}
  calls: {tool: summarize_visits, keep: ship}
  days: {tool: summarize_visits, from: events, by_day: true, time_zone: Europe/Berlin}
  use: {tool: summarize_attributes, group_by: [day, fence_id], summarize: {duration_s: sum}}
  voyages: {tool: reconstruct_tracks, from: ships, keep: ship}

outputs:
  log: {type: file, from: calls, path: out/calls.csv}
  berths: {type: file, from: use, path: out/use_by_day.csv}
  picture: {type: map, from: voyages, path: out/voyages.html, colour_by: ship, context: ports.csv}

tests:
  one ship is found in port, and is in another when the rows end:
    - at: 2026-01-15T12:00:00Z
    - expect:
        log:
          - {ship: Alma, fence_id: Westhaven, began: enter, is_open: false}
          - {ship: Birte, fence_id: Osterbucht, began: found, is_open: false}
          - {ship: Alma, fence_id: Norderkai, began: enter, is_open: false}
          - {ship: Birte, fence_id: Westhaven, began: enter, is_open: true}
          - {ship: Alma, fence_id: Osterbucht, began: enter, is_open: false}

summary: >-
  Each morning, how far each van drove the day before and where it stopped. For the made-up rows
  here, add `--at 2026-01-15T05:00:00Z` to `wakeline run`.

schedule: {at: "06:00", time_zone: Europe/Berlin}

sources:
  vans: {type: file, path: positions.csv, track: van, time: time, x: lon, y: lat, period: 1 d}

steps:
  trips: {tool: reconstruct_tracks, time_gap: 30 min, summarize: {speed_kmh: max}}
  totals:
    tool: summarize_attributes
    group_by: van
    summarize: {length_m: sum, start_time: min, end_time: max, max_speed_kmh: max}
  rounded: {tool: calculate_field, fields: {km: "round(sum_length_m / 1000, 1)"}}
  report:
    tool: select_fields
    keep: [van, count, km, min_start_time, max_end_time, max_max_speed_kmh]
    rename: {count: trips, min_start_time: left, max_end_time: back, max_max_speed_kmh: top_kmh}
  stops: {tool: find_dwell_locations, from: vans, duration: 10 min, time_gap: 30 min}

outputs:
  table: {type: file, from: report, path: "out/{run_time:%Y-%m-%d}/report.csv"}
  halts: {type: file, from: stops, path: "out/{run_time:%Y-%m-%d}/stops.csv"}
  routes: {type: map, from: trips, path: "out/{run_time:%Y-%m-%d}/trips.html", title: Trips}

tests:
  the report covers yesterday, and not this morning's early start:
    - at: 2026-01-15T05:00:00Z
    - expect:
        table:
          - {van: van-1, trips: 1, left: "2026-01-14T07:00:00Z"}
          - {van: van-2, trips: 2, left: "2026-01-14T07:30:00Z"}
        halts:
          - {van: van-1, duration_s: 1200}
          - {van: van-1, duration_s: 1980}
          - {van: van-2, duration_s: 900}
          - {van: van-2, duration_s: 1440}
          - {van: van-2, duration_s: 2400}

summary: >-
  Each Monday, where drivers braked hard more often than by chance in the week before. For the
  made-up rows here, add `--at 2026-01-12T06:00:00Z` to `wakeline run`.

schedule: {at: "07:00", days: [mon], time_zone: Europe/Berlin}

sources:
  braking: {type: file, path: braking.csv, time: time, x: lon, y: lat, period: 7 d}
  city: {type: file, path: city.geojson}

steps:
  cells: {tool: find_hot_spots, from: braking, h3: 9, with: city}
  hot: {tool: filter_by_expression, where: gi_bin >= 2}
  places: {tool: find_point_clusters, distance: 500 m, min_points: 1, emit: centres}

outputs:
  picture:
    type: map
    from: cells
    path: "out/{run_time:%Y-%m-%d}/hot_spots.html"
    title: Hard braking
    context: city.geojson
  list: {type: file, from: places, path: "out/{run_time:%Y-%m-%d}/places.geojson"}
  # Running a week again swaps that week's rows, and leaves the others.
  history: {type: layer, from: hot, name: hot_spots, write: replace_period}

tests:
  two junctions stand out:
    - at: 2026-01-12T06:00:00Z
    - expect: {list: [{cluster_id: 1}, {cluster_id: 2}]}
  a week with no rows has no hot spots:
    - at: 2026-01-19T06:00:00Z
    - expect: {list: [], picture: []}

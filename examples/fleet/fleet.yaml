summary: Follows a simulated fleet through made-up zones for 20 seconds.

feeds:
  vans: {type: simulator, tracks: 60, extent: 4 km, duration: 20 s}

sources:
  zones: {type: file, path: zones.geojson, id: name}

steps:
  motion: {tool: calculate_motion_statistics, fields: [speed_kmh], speed_unit: kmh}
  visits: {tool: geofence, with: zones, exit_margin: 10 m, events: [enter, exit]}
  rounded: {tool: calculate_field, fields: {speed_kmh: round(speed_kmh)}}
  brief:
    tool: select_fields
    keep: [event_time, id, event, fence_id, speed_kmh, lon, lat]
    rename: {id: van, fence_id: zone}

outputs:
  screen: {type: stdout}

tests:
  a van that drives into the market has entered it, but was already in the old town:
    - at: 2026-01-15T12:01:00Z
    - send:
        vans:
          - {id: van-1, t: "2026-01-15T12:00:00Z", lon: 9.984, lat: 53.55}
          - {id: van-1, t: "2026-01-15T12:01:00Z", lon: 9.990, lat: 53.55}
    - expect:
        screen: [{van: van-1, event: enter, zone: Market, speed_kmh: 24}]

# Warnings over crews whose positions come late. Each test is run by `wakeline test`.
feeds:
  crews: {type: http, track: id, time: t, x: lon, y: lat, fields: {id: text, t: time, lon: float, lat: float}}
sources:
  warnings:
    type: inline
    id: name
    time: since
    end_time: until
    geometry: shape
    rows:
      - name: flood
        since: "2026-01-15T12:01:00Z"
        until: "2026-01-15T12:21:00Z"
        shape: POLYGON ((10 50, 10.01 50, 10.01 50.01, 10 50.01, 10 50))
steps:
  visiting: {tool: geofence, from: crews, with: warnings}
  inside: {tool: detect_incidents, from: crews, open: inside(warnings), emit: changes}
  near: {tool: detect_incidents, from: crews, open: "near(warnings, '300 m')", emit: changes}
  lagging: {tool: delay, from: crews, by: 10 min}
  later: {tool: geofence, from: lagging, with: warnings}
outputs:
  visits: {type: stdout, from: visiting}
  exposed: {type: stdout, from: inside}
  close: {type: stdout, from: near}
  delayed: {type: stdout, from: later}
tests:
  a warning begins and ends on time over an old position:
    - at: 2026-01-15T12:00:00Z
    - send:
        crews:
          - {id: a, t: "2026-01-15T11:30:00Z", lon: 10.005, lat: 50.005}
          - {id: b, t: "2026-01-15T11:30:00Z", lon: 10.012, lat: 50.005}
    - at: 2026-01-15T12:01:00Z
    - expect:
        visits: [{id: a, event: found, event_time: "2026-01-15T12:01:00Z"}]
        exposed: [{id: a, incident_status: Started, event_time: "2026-01-15T12:01:00Z"}]
        close: [{id: a, incident_status: Started}, {id: b, incident_status: Started}]
        delayed: []
    - restart
    - at: 2026-01-15T12:21:01Z
    - expect:
        visits: [{event: lost, event_time: "2026-01-15T12:21:00Z", visit_duration_s: 1200}]
        exposed: [{incident_status: Ended, event_time: "2026-01-15T12:21:00Z", incident_duration_s: 1200}]
        close: [{id: a, incident_status: Ended}, {id: b, incident_status: Ended}]
        delayed: [{event: found, event_time: "2026-01-15T12:01:00Z"}]

  a crew that is always half an hour behind is warned once:
    - at: 2026-01-15T12:00:00Z
    - send: {crews: [{id: a, t: "2026-01-15T11:30:00Z", lon: 10.005, lat: 50.005}]}
    - at: 2026-01-15T12:10:00Z
    - send: {crews: [{id: a, t: "2026-01-15T11:40:00Z", lon: 10.005, lat: 50.005}]}
    - expect: {visits: [{event: found}], exposed: [{incident_status: Started}]}
    - at: 2026-01-15T12:40:00Z
    - send: {crews: [{id: a, t: "2026-01-15T12:10:00Z", lon: 10.005, lat: 50.005}]}
    - at: 2026-01-15T13:00:00Z
    - send: {crews: [{id: a, t: "2026-01-15T12:30:00Z", lon: 10.005, lat: 50.005}]}
    - wait: 1 min
    - expect: {visits: [{event: lost}], exposed: [{incident_status: Ended}]}

  a backlog that comes row by row raises nothing:
    - at: 2026-01-15T12:05:00Z
    - send: {crews: [{id: a, t: "2026-01-15T09:00:00Z", lon: 10.005, lat: 50.005}]}
    - wait: 3 s
    - send: {crews: [{id: a, t: "2026-01-15T09:10:00Z", lon: 10.006, lat: 50.005}]}
    - wait: 3 s
    - restart
    - send: {crews: [{id: a, t: "2026-01-15T09:20:00Z", lon: 9.9, lat: 50.005}]}
    - wait: 1 h
    - expect: {visits: [], exposed: [], close: [], delayed: []}

  a crew that keeps catching up is warned meanwhile:
    - at: 2026-01-15T12:00:50Z
    - send: {crews: [{id: a, t: "2026-01-15T11:30:00Z", lon: 10.005, lat: 50.005}]}
    - at: 2026-01-15T12:00:54Z
    - send: {crews: [{id: a, t: "2026-01-15T11:30:12Z", lon: 10.005, lat: 50.005}]}
    - restart
    - at: 2026-01-15T12:00:58Z
    - send: {crews: [{id: a, t: "2026-01-15T11:30:24Z", lon: 10.005, lat: 50.005}]}
    - at: 2026-01-15T12:01:02Z
    - send: {crews: [{id: a, t: "2026-01-15T11:30:36Z", lon: 10.005, lat: 50.005}]}
    - expect:
        visits: [{event: found, event_time: "2026-01-15T12:01:00Z"}]
        exposed: [{incident_status: Started, event_time: "2026-01-15T12:01:00Z"}]

  a backlog that ends under the warning is found there:
    - at: 2026-01-15T12:05:00Z
    - send:
        crews:
          - {id: a, t: "2026-01-15T09:00:00Z", lon: 9.9, lat: 50.005}
          - {id: a, t: "2026-01-15T09:10:00Z", lon: 10.005, lat: 50.005}
    - wait: 6 s
    - expect: {visits: [{event: found}], exposed: [{incident_status: Started}]}

  a backlog from within the warning counts after it has ended:
    - at: 2026-01-15T13:00:00Z
    - send:
        crews:
          - {id: a, t: "2026-01-15T12:05:00Z", lon: 9.9, lat: 50.005}
          - {id: a, t: "2026-01-15T12:10:00Z", lon: 10.005, lat: 50.005}
          - {id: a, t: "2026-01-15T12:15:00Z", lon: 9.9, lat: 50.005}
    - expect:
        visits: [{event: enter}, {event: exit}]
        exposed: [{incident_status: Started}, {incident_status: Ended, incident_duration_s: 300}]

  a warning that was over before the position came warns nobody:
    - at: 2026-01-15T12:30:00Z
    - send: {crews: [{id: a, t: "2026-01-15T11:30:00Z", lon: 10.005, lat: 50.005}]}
    - wait: 2 h
    - expect: {visits: [], exposed: []}

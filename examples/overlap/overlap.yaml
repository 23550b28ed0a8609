summary: >
  A provider answers each poll with its last ten minutes, so every position comes many times,
  and with a new `age_s`. `deduplicate` stores each once.

feeds:
  boats:
    type: poll
    url: "${PROVIDER_URL}"
    every: 1 min
    fields: {id: text, t: time, lon: float, lat: float, age_s: float}
    track: id
    time: t
    x: lon
    y: lat

steps:
  once: {tool: deduplicate, remember: 1 h}

outputs:
  history: {type: file, path: out/positions.parquet, roll: 1 h}

tests:
  a position that comes again is dropped, even after a restart:
    - at: 2026-01-15T12:01:00Z
    - send:
        boats: [{id: b1, t: "2026-01-15T12:00:00Z", lon: 5.3, lat: 60.4, age_s: 60}]
    - restart
    - wait: 1 min
    - send:
        boats:
          - {id: b1, t: "2026-01-15T12:00:00Z", lon: 5.3, lat: 60.4, age_s: 120}
          - {id: b1, t: "2026-01-15T12:01:30Z", lon: 5.31, lat: 60.4, age_s: 30}
    - expect:
        history: [{t: "2026-01-15T12:00:00Z"}, {t: "2026-01-15T12:01:30Z"}]

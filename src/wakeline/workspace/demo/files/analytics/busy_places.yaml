# An analytic with sources alone is batch: it runs to its end, here on a schedule.
summary: Counts the last quarter of an hour's positions in squares

schedule: {every: 2 min}

sources:
  recent: {type: layer, name: van_history, period: 15 min}

steps:
  squares: {tool: aggregate_points, square: 500 m}

outputs:
  map:
    type: layer
    name: busy_places
    summary: Positions per square in the last 15 minutes
    write: replace

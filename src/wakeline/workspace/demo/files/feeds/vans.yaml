# A feed is rows that keep arriving. This one is made up, so that the demo needs no network.
# For your own vehicles, use `type: http` and POST their rows, or `poll`, `kafka` or `mqtt`.
summary: Sixty delivery vans on a street grid
type: simulator
tracks: 60
every: 1 s
center: [-87.72, 41.9]
extent: 4 km
speed: 32 km/h

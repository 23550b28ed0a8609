# A source is rows that are loaded when an analytic starts.
# This one is a GeoJSON file in data/ and sets `id`, so its fences can be edited on the live map.
summary: The places that the vans are watched in
type: file
path: ../data/zones.geojson
id: id
fields: {id: text, name: text}

# An analytic that takes rows from a feed is live. Save a change to this file, and it is taken up
# while the demo runs.
summary: Which van is in which zone

steps:
  visits:
    tool: geofence
    from: vans                # feeds/vans.yaml
    with: zones               # sources/zones.yaml
    exit_margin: 10 m         # jitter on a border is still one visit
    dwell_after: 3 min

# The live map shows events with no output at all. To be told of them, add a `webhook` or `notify`.
outputs:
  visit_log: {type: layer, name: visits, retain: 7 d, summary: Zone events}

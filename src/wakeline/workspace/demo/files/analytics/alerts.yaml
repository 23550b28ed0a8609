# An analytic that takes rows from a feed is live. Each step takes the rows of the one above it,
# unless it says `from`. Save a change to this file, and it is taken up while the demo runs.
summary: Visits to zones, and speeding

steps:
  motion:
    tool: calculate_motion_statistics
    from: vans                # feeds/vans.yaml
    fields: [speed_kmh]
    speed_unit: kmh

  speeding:
    tool: detect_incidents
    open: speed_kmh > 60
    close: speed_kmh < 55     # lower, so that a van near the limit is one incident and not many
    confirm_after: 2 s
    emit: changes             # one row as it starts, and one as it ends

  visits:
    tool: geofence
    from: motion
    with: zones               # sources/zones.yaml
    exit_margin: 10 m         # jitter on a border is still one visit
    dwell_after: 3 min

# The live map shows events with no output at all. To be told of them, add a `webhook` or `notify`.
outputs:
  speeding_log: {type: layer, from: speeding, name: speeding, retain: 7 d, summary: Speeding incidents}
  visit_log: {type: layer, from: visits, name: visits, retain: 7 d, summary: Zone events}

# Each step takes the rows of the one above it, unless it says `from`.
summary: Speeding, the vans' paths, and a delayed copy for the public

steps:
  motion:
    tool: calculate_motion_statistics
    from: vans
    fields: [speed_kmh, bearing_deg]
    speed_unit: kmh

  rounded:
    tool: calculate_field
    fields: {speed_kmh: round(speed_kmh), bearing_deg: round(bearing_deg)}

  speeding:
    tool: detect_incidents
    open: speed_kmh > 60
    close: speed_kmh < 55     # lower, so that a van near the limit is one incident and not many
    confirm_after: 2 s
    emit: changes             # one row as it starts, and one as it ends

  # The public sees where a van was, but neither where it is nor how fast it goes.
  delayed: {tool: delay, from: vans, by: 30 s}

# Layers are rows that Wakeline stores, and serves to ArcGIS and QGIS.
outputs:
  speeding_log: {type: layer, from: speeding, name: speeding, retain: 7 d, summary: Speeding incidents}

  latest:
    type: layer
    from: rounded
    name: vans_now
    summary: Each van's latest position
    keep: latest

  history:
    type: layer
    from: rounded
    name: van_history
    summary: Every position of the last day
    retain: 1 d

  public:
    type: layer
    from: delayed
    name: vans_public
    summary: Each van, 30 seconds ago
    keep: latest
    public: true              # needs no token

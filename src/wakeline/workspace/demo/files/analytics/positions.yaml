# Layers are rows that Wakeline stores, and serves to ArcGIS and QGIS.
summary: Where the vans are and have been, and a delayed copy for the public

steps:
  motion:
    tool: calculate_motion_statistics
    from: vans
    fields: [speed_kmh, bearing_deg]
    speed_unit: kmh

  rounded:
    tool: calculate_field
    fields: {speed_kmh: round(speed_kmh), bearing_deg: round(bearing_deg)}

  # The public sees where a van was, but neither where it is nor how fast it goes.
  delayed: {tool: delay, from: vans, by: 30 s}

outputs:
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

summary: >
  Follows each truck at its own stops, and tells a customer whose free waiting time has run out.
  It keeps a table of visits, and one of who is on site now. Set MAIL_SERVER to an address
  such as mailtos://user:password@example.com?from=dispatch@example.com.

feeds:
  trucks:
    type: http
    fields: {id: text, t: time, lon: float, lat: float}
    track: id
    time: t
    x: lon
    y: lat
  # An order that is sent again replaces the old one, as when it goes to another truck.
  orders:
    type: http
    fields: {order: text, truck: text, site: text, customer: text}
    id: order

sources:
  sites: {type: file, path: sites.csv, id: site, x: lon, y: lat, radius: 150 m}
  customers: {type: file, path: customers.csv, id: customer}

steps:
  placed: {tool: join_features, from: orders, with: sites, match: {site: site}, geometry: with}
  stops: {tool: join_features, with: customers, match: {customer: customer}, keep: all}
  events:
    tool: geofence
    from: trucks
    with: stops
    with_window: 2 d
    match: {id: truck}
    exit_margin: 50 m
    dwell_after: free min
  overdue: {tool: filter_by_expression, where: event = 'dwell'}

outputs:
  visits: {type: layer, from: events, name: visits, keep: latest, key: visit_id}
  on_site: {type: layer, from: events, name: on-site, keep: open}
  message:
    type: notify
    from: overdue
    to: "${MAIL_SERVER}&to={{ fence_email }}"
    subject: "Order {{ fence_order }} is waiting"
    body: "Our truck has been at {{ fence_address }} for {{ fence_free }} minutes."

tests:
  two orders at one site each have their customer's free time:
    - at: 2026-01-15T08:00:00Z
    - send:
        orders:
          - {order: O1, truck: t1, site: S1, customer: Arden}
          - {order: O2, truck: t1, site: S1, customer: Birch}
          - {order: O3, truck: t2, site: S2, customer: Cole}
        trucks: [{id: t1, t: "2026-01-15T08:00:00Z", lon: 9.95, lat: 53.55}]
    - at: 2026-01-15T09:00:00Z
    - send: {trucks: [{id: t1, t: "2026-01-15T09:00:00Z", lon: 9.99, lat: 53.55}]}
    - restart
    - at: 2026-01-15T09:45:00Z
    # On to a site that is another truck's stop.
    - send: {trucks: [{id: t1, t: "2026-01-15T09:45:00Z", lon: 10.02, lat: 53.54}]}
    - expect:
        visits:
          - {event: enter, fence_id: S1/O1}
          - {event: enter, fence_id: S1/O2}
          - {event: dwell, fence_order: O1, event_time: "2026-01-15T09:30:00Z"}
          - {event: exit, fence_order: O1, visit_duration_s: 2700}
          - {event: exit, fence_order: O2, visit_duration_s: 2700}
        message: [{fence_order: O1, fence_email: goods@arden.example.com}]

  an order follows its truck, and a customer with no limit gets no message:
    - at: 2026-01-15T08:00:00Z
    - send:
        orders: [{order: O3, truck: t2, site: S2, customer: Cole}]
        trucks: [{id: t1, t: "2026-01-15T08:00:00Z", lon: 10.02, lat: 53.54}]
    - at: 2026-01-15T08:10:00Z
    - send: {orders: [{order: O3, truck: t1, site: S2, customer: Cole}]}
    - wait: 5 h
    - expect:
        on_site: [{id: t1, event: found, fence_order: O3, visit_start: "2026-01-15T08:10:00Z"}]
        message: []

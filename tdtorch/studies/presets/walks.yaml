description: The three five-state random walks, judged by the projected Bellman error.

values:
  tasks: [walk-tabular, walk-inverted, walk-dependent]
  methods: [td, gtd2, tdc, tdrc, etd, gem, tdec, tderc]
  metric: bellman_error
  start: zero
  seeds: 200
  steps: 3_000
  evaluations: 30
  lr: [0.5, 0.25, 0.125, 0.0625, 0.03125, 0.015625, 0.0078125, 0.00390625, 0.001953125,
       0.0009765625]
  tuning_seeds: 50
  sensitivity: true

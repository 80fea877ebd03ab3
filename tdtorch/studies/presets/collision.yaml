description: The Collision task, with off-policy TD beside traces, ETD and learned emphases.

values:
  tasks: [collision]
  methods: [td, td-lambda, tdrc, etd, gem, tdec, tderc]
  lam: [1.0]
  start: zero
  seeds: 50
  steps: 20_000
  evaluations: 40
  lr: [0.25, 0.125, 0.0625, 0.03125, 0.015625, 0.0078125, 0.00390625, 0.001953125, 0.0009765625,
       0.00048828125, 0.000244140625, 0.0001220703125]
  tuning_seeds: 30
  sensitivity: true

format: 2
values:
  kind: values
  tasks: [collision]
  methods: [td, td-lambda, tdrc, etd, gem, tdec, tderc]
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20,
    21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40,
    41, 42, 43, 44, 45, 46, 47, 48, 49]
  steps: 20000
  evaluations: 40
  lr: [0.25, 0.125, 0.0625, 0.03125, 0.015625, 0.0078125, 0.00390625, 0.001953125,
    0.0009765625, 0.00048828125, 0.000244140625, 0.0001220703125]
  tuning_seeds: 30
  start: zero
  secondary_decay: 1.0
  sensitivity: true
  other_decays: []
  metric: value_error
  lam: [1.0]
  emphasis_lr: 0.025
versions: {tdtorch: 0.1.0, torch: 2.16.0, lightning: 2.6.6, gymnasium: 1.4.0, mujoco: 4.2.0,
  numba: 0.68.1, numpy: 2.5.5, python: 3.14.8}

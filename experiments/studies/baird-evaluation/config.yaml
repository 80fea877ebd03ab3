format: 2
values:
  kind: values
  tasks: [baird-original-p0.05, baird-one-hot-p0.05, baird-zero-hot-p0.05, baird-aliased-p0.05]
  methods: [td, etd, semi-gradient, gem, tdec, tderc]
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20,
    21, 22, 23, 24, 25, 26, 27, 28, 29]
  steps: 100000
  evaluations: 50
  lr: [0.1, 0.05, 0.025, 0.0125, 0.00625, 0.003125, 0.0015625, 0.00078125, 0.000390625,
    0.0001953125, 9.765625e-05, 4.8828125e-05, 2.44140625e-05, 1.220703125e-05, 6.103515625e-06,
    3.0517578125e-06, 1.52587890625e-06, 7.62939453125e-07, 3.814697265625e-07, 1.9073486328125e-07]
  tuning_seeds: 10
  start: normal
  secondary_decay: 1.0
  sensitivity: true
  other_decays: []
  metric: value_error
  lam: [0.9]
  emphasis_lr: 0.025
versions: {tdtorch: 0.1.0, torch: 2.16.0, lightning: 2.6.6, gymnasium: 1.4.0, mujoco: 4.2.0,
  numba: 0.68.1, numpy: 2.5.5, python: 3.14.8}

format: 2
tuned:
  kind: values
  tasks: [kolter]
  methods: [td, tdrc, etd, tderc]
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  steps: 4000000
  evaluations: 40
  lr: [0.03, 0.01, 0.003, 0.001, 0.0003, 0.0001, 3.0e-05, 1.0e-05, 3.0e-06, 1.0e-06,
    3.0e-07]
  tuning_seeds: 3
  start: zero
  secondary_decay: 1.0
  sensitivity: false
  other_decays: []
  metric: value_error
  lam: [0.9]
  emphasis_lr: 0.025
converged:
  kind: values
  tasks: [kolter]
  methods: [td]
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  steps: 15000000
  evaluations: 40
  lr: [0.005]
  tuning_seeds: 3
  start: zero
  secondary_decay: 1.0
  sensitivity: false
  other_decays: []
  metric: value_error
  lam: [0.9]
  emphasis_lr: 0.025
versions: {tdtorch: 0.1.0, torch: 2.16.0, lightning: 2.6.6, gymnasium: 1.4.0, mujoco: 4.2.0,
  numba: 0.68.1, numpy: 2.5.5, python: 3.14.8}

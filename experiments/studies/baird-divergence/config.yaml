format: 2
emphasis:
  kind: emphasis
  tasks: [baird-original-p0.7, baird-original-p0.8, baird-original-p0.9]
  methods: [semi-gradient, gem, tdec, tderc]
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20,
    21, 22, 23, 24, 25, 26, 27, 28, 29]
  steps: 1000000
  evaluations: 50
  lr: [0.001]
  tuning_seeds: 3
  start: normal
  secondary_decay: 1.0
  sensitivity: false
  other_decays: []
versions: {tdtorch: 0.1.0, torch: 2.16.0, lightning: 2.6.6, gymnasium: 1.4.0, mujoco: 4.2.0,
  numba: 0.68.1, numpy: 2.5.5, python: 3.14.8}

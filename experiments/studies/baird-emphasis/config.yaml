format: 1
p0.1:
  kind: emphasis
  tasks: [baird-original, baird-one-hot, baird-zero-hot, baird-aliased]
  methods: [follow-on, semi-gradient, gem, tdec, tderc]
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20,
    21, 22, 23, 24, 25, 26, 27, 28, 29]
  steps: 1000000
  evaluations: 50
  lr: [0.2, 0.1, 0.05, 0.025, 0.0125, 0.00625, 0.003125, 0.0015625, 0.00078125, 0.000390625,
    0.0001953125, 9.765625e-05]
  tuning_seeds: 3
  start: normal
  secondary_decay: 1.0
  sensitivity: true
  other_decays: [0.01, 0.1, 10.0]
p0.3:
  kind: emphasis
  tasks: [baird-original-p0.3, baird-one-hot-p0.3, baird-zero-hot-p0.3, baird-aliased-p0.3]
  methods: [follow-on, semi-gradient, gem, tdec, tderc]
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20,
    21, 22, 23, 24, 25, 26, 27, 28, 29]
  steps: 2000000
  evaluations: 50
  lr: [0.2, 0.1, 0.05, 0.025, 0.0125, 0.00625, 0.003125, 0.0015625, 0.00078125, 0.000390625,
    0.0001953125, 9.765625e-05]
  tuning_seeds: 3
  start: normal
  secondary_decay: 1.0
  sensitivity: true
  other_decays: [0.01, 0.1, 10.0]
p0.8:
  kind: emphasis
  tasks: [baird-original-p0.8]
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
versions: {tdtorch: 0.1.0, torch: 2.13.0+cpu, lightning: 2.6.6, gymnasium: 1.4.0,
  mujoco: 4.2.0, numba: 0.68.1, numpy: 2.4.6, python: 3.11.7}

format: 2
emphasis:
  kind: emphasis
  tasks: [baird-original]
  methods: [follow-on, gem, tdec, tderc]
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20,
    21, 22, 23, 24, 25, 26, 27, 28, 29]
  steps: 1000000
  evaluations: 50
  lr: [0.2, 0.1, 0.05, 0.025, 0.0125, 0.00625, 0.003125, 0.0015625, 0.00078125, 0.000390625,
    0.0001953125, 9.765625e-05]
  tuning_seeds: 3
  start: normal
  secondary_decay: 1.0
  sensitivity: false
  other_decays: []
control:
  kind: control
  tasks: [Reacher-v5]
  methods: [off-pac, ace, tderc]
  seeds: [0, 1, 2]
  gamma: 0.99
  hidden: [64, 64]
  critic_lr: 0.002
  emphasis_lr: 5.0e-05
  secondary_decay: 1.0
  target_rate: 0.05
  max_grad_norm: null
  critic: action
  critic_optimizer: td
  actor_lr: 0.003
  actor_period: 2
  entropy: 0.003
  steps: 60000
  evaluations: 12
  schedule: exponential
  decay_share: 0.3
  envs: 10
  batch_size: 100
  replay_size: 1000000
  episodes: 20
  excursions: 3
  deterministic: false
  rollout_share: null
versions: {tdtorch: 0.1.0, torch: 2.16.0, lightning: 2.6.6, gymnasium: 1.4.0, mujoco: 4.2.0,
  numba: 0.68.1, numpy: 2.5.5, python: 3.14.8}

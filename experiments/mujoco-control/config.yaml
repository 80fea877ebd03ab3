format: 1
control:
  kind: control
  tasks: [Hopper-v5, Walker2d-v5, Swimmer-v5, HalfCheetah-v5, Reacher-v5]
  methods: [off-pac, ace, semi-gradient, gem, tdec, tderc]
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  steps: 200000
  evaluations: 8
  gamma: 0.99
  envs: 10
  batch_size: 100
  replay_size: 1000000
  hidden: [64, 64]
  critic_lr: 0.002
  emphasis_lr: 5.0e-05
  secondary_decay: 1.0
  schedule: exponential
  decay_share: 0.3
  episodes: 40
  rollout_share: 0.15
  critic: action
  critic_optimizer: td
  target_rate: 0.05
  actor_lr: {off-pac: 0.001, ace: 0.003, semi-gradient: 0.0003, gem: 0.001, tdec: 0.003,
    tderc: 0.003}
  actor_period: 2
  entropy: 0.003
  excursions: 20
versions: {tdtorch: 0.1.0, torch: 2.13.0+cpu, lightning: 2.6.6, gymnasium: 1.4.0,
  mujoco: 4.2.0, numba: 0.68.1, numpy: 2.4.6, python: 3.11.7}

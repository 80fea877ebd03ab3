format: 1
control:
  kind: control
  tasks: [Pendulum-v1, InvertedPendulum-v5, CartPole-v1]
  methods: [tderc]
  seeds: [0, 1, 2]
  steps: 50000
  evaluations: 2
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
  episodes: 5
  rollout_share: null
  critic: action
  critic_optimizer: td
  target_rate: 0.05
  actor_lr: 0.003
  actor_period: 2
  entropy: 0.003
  excursions: 0
versions: {tdtorch: 0.1.0, torch: 2.13.0+cpu, lightning: 2.6.6, gymnasium: 1.4.0,
  mujoco: 4.2.0, numba: 0.68.1, numpy: 2.4.6, python: 3.11.7}

format: 1
linear:
  kind: evaluation
  tasks: [Reacher-v5, HalfCheetah-v5, Hopper-v5, Walker2d-v5, Swimmer-v5]
  methods: [td, tdc, tdrc, etd, gem, tdec, tderc]
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  steps: 200000
  evaluations: 8
  gamma: 0.99
  envs: 50
  batch_size: 100
  replay_size: 1000000
  hidden: [64, 64]
  critic_lr: {td: 0.008, tdc: 0.032, tdrc: 0.008, etd: 0.008, gem: 0.008, tdec: 0.008,
    tderc: 0.008}
  emphasis_lr: 5.0e-05
  secondary_decay: 1.0
  schedule: exponential
  decay_share: 0.3
  episodes: 10
  rollout_share: 1.5
  features: 512
  states: 200
  rollouts: 3
  policy_steps: 100000
  sweep:
    distance: [0.1, 0.5]
neural:
  kind: evaluation
  tasks: [Reacher-v5, HalfCheetah-v5]
  methods: [td, tdc, tdrc, etd, gem, tdec, tderc]
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  steps: 200000
  evaluations: 8
  gamma: 0.99
  envs: 50
  batch_size: 100
  replay_size: 1000000
  hidden: [64, 64]
  critic_lr: 0.001
  emphasis_lr: 5.0e-05
  secondary_decay: 1.0
  decay_share: 0.3
  episodes: 10
  rollout_share: 1.5
  distance: 0.1
  features: 0
  states: 200
  rollouts: 3
  policy_steps: 100000
  sweep:
    schedule: [exponential, constant]
versions: {tdtorch: 0.1.0, torch: 2.13.0+cpu, lightning: 2.6.6, gymnasium: 1.4.0,
  mujoco: 4.2.0, numba: 0.68.1, numpy: 2.4.6, python: 3.11.7}

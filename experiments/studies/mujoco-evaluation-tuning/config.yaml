format: 1
linear:
  kind: evaluation
  tasks: [Reacher-v5, HalfCheetah-v5]
  methods: [td, tdc, tdrc, etd, gem, tdec, tderc]
  seeds: [1001, 1002, 1003]
  steps: 100000
  evaluations: 2
  gamma: 0.99
  envs: 25
  batch_size: 100
  replay_size: 1000000
  hidden: [64, 64]
  emphasis_lr: 5.0e-05
  secondary_decay: 1.0
  schedule: exponential
  decay_share: 0.3
  episodes: 10
  rollout_share: null
  distance: 0.1
  features: 512
  states: 128
  rollouts: 2
  policy_steps: 100000
  sweep:
    critic_lr: [0.002, 0.008, 0.032]
versions: {tdtorch: 0.1.0, torch: 2.13.0+cpu, lightning: 2.6.6, gymnasium: 1.4.0,
  mujoco: 4.2.0, numba: 0.68.1, numpy: 2.4.6, python: 3.11.7}

description: mujoco-evaluation at full scale, 30 seeds of a million steps.

linear: &linear
  kind: evaluation
  tasks: [Reacher-v5, HalfCheetah-v5, Hopper-v5, Walker2d-v5, Swimmer-v5]
  methods: [td, tdc, tdrc, etd, gem, tdec, tderc]
  seeds: 30
  steps: 1_000_000
  envs: 50
  evaluations: 20
  features: 512
  states: 500
  rollouts: 6
  rollout_share: 1.5  # all seeds and methods share these rollouts
  # A fifth of each method's best in mujoco-evaluation-tuning, for five times the updates.
  critic_lr:
    {td: 1.6e-3, tdc: 6.4e-3, tdrc: 1.6e-3, etd: 1.6e-3, gem: 1.6e-3, tdec: 1.6e-3, tderc: 1.6e-3}
  sweep: {distance: [0.1, 0.5]}

neural:
  <<: *linear
  tasks: [Reacher-v5, HalfCheetah-v5]
  features: 0
  critic_lr: 1e-3
  distance: 0.1
  sweep: {schedule: [exponential, constant]}

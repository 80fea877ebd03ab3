description: Seven estimators of a trained policy's values on five MuJoCo tasks, 10 seeds of 200,000 steps.

linear: &linear
  kind: evaluation
  tasks: [Reacher-v5, HalfCheetah-v5, Hopper-v5, Walker2d-v5, Swimmer-v5]
  methods: [td, tdc, tdrc, etd, gem, tdec, tderc]
  seeds: 10
  steps: 200_000
  envs: 50
  evaluations: 8
  features: 512
  states: 200
  rollouts: 3
  rollout_share: 1.5  # all seeds and methods share these rollouts
  # Each method's best in mujoco-evaluation-tuning.
  critic_lr: {td: 8e-3, tdc: 3.2e-2, tdrc: 8e-3, etd: 8e-3, gem: 8e-3, tdec: 8e-3, tderc: 8e-3}
  sweep: {distance: [0.1, 0.5]}

neural:
  <<: *linear
  tasks: [Reacher-v5, HalfCheetah-v5]
  features: 0
  critic_lr: 1e-3
  distance: 0.1
  sweep: {schedule: [exponential, constant]}

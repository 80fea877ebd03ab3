description: Choosing the linear step sizes of mujoco-evaluation, on seeds that it does not report.

linear:
  kind: evaluation
  tasks: [Reacher-v5, HalfCheetah-v5]
  methods: [td, tdc, tdrc, etd, gem, tdec, tderc]
  seeds: [1001, 1002, 1003]
  steps: 100_000
  envs: 25  # as many updates as in the study, on half its data
  evaluations: 2
  features: 512
  states: 128
  rollouts: 2
  sweep: {critic_lr: [2e-3, 8e-3, 3.2e-2]}

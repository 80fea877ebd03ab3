description: Choosing the actor step sizes of mujoco-control, on seeds that it does not report.

control:
  tasks: [Reacher-v5, HalfCheetah-v5]
  methods: [off-pac, ace, semi-gradient, gem, tdec, tderc]
  seeds: [1001, 1002, 1003]
  steps: 50_000
  evaluations: 2
  episodes: 40
  excursions: 0
  rollout_share: 0.2
  sweep: {actor_lr: [3e-4, 1e-3, 3e-3]}

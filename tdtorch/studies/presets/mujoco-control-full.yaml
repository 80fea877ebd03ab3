description: mujoco-control at full scale, 30 seeds of a million steps.

control:
  tasks: [Hopper-v5, Walker2d-v5, Swimmer-v5, HalfCheetah-v5, Reacher-v5]
  methods: [off-pac, ace, semi-gradient, gem, tdec, tderc]
  seeds: 30
  steps: 1_000_000
  evaluations: 20
  episodes: 40
  excursions: 20
  rollout_share: 0.15
  # Each method's best in mujoco-control-tuning.
  actor_lr: {off-pac: 1e-3, ace: 3e-3, semi-gradient: 3e-4, gem: 1e-3, tdec: 3e-3, tderc: 3e-3}

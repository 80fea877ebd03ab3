description: The "mlp" online agent with one factor changed at a time, 3 seeds of 50,000 steps on two tasks.

base: &base
  kind: online
  architecture: mlp
  tasks: [HalfCheetah-v5, Hopper-v5]
  seeds: [101, 102, 103]  # not the reported ones
  steps: 50_000
  evaluations: 5
  methods: [off-pac]
  critic_optimizer: td
  target_rate: 0.02
  schedule: constant

no-target: {<<: *base, target_rate: 1}
tdrc: {<<: *base, critic_optimizer: tdrc}
tderc: {<<: *base, methods: [tderc]}
exponential: {<<: *base, schedule: exponential}

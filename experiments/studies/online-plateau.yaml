description: Why an online agent with no target network levels off on HalfCheetah, in four variants.

online:
  architecture: mlp
  tasks: [HalfCheetah-v5]
  seeds: [101, 102, 103]  # not the reported ones
  steps: 60_000
  evaluations: 3
  target_rate: 1
  sweep: {lookahead: [1, 2], pessimism: [1, 0.4]}

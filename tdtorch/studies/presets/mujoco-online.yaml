description: The default online agent on HalfCheetah, Hopper and Walker2d, 3 seeds of 100,000 steps.

online:
  tasks: [HalfCheetah-v5, Hopper-v5, Walker2d-v5]
  seeds: 3
  steps: 100_000
  evaluations: 5

description: Emphasis learning on Baird's problem, and emphatic actor-critic on Reacher-v5.

emphasis:
  tasks: [baird-original]
  methods: [follow-on, gem, tdec, tderc]
  seeds: 30
  steps: 1_000_000
  evaluations: 50

control:
  tasks: [Reacher-v5]
  methods: [off-pac, ace, tderc]
  seeds: 3
  steps: 60_000
  evaluations: 12
  episodes: 20

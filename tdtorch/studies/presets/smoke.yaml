description: A few seconds of each experiment, to check an installation.

emphasis:
  tasks: [baird-original]
  methods: [follow-on, tderc]
  seeds: 2
  steps: 20_000
  lr: [0.025]

control:
  tasks: [Reacher-v5]
  methods: [off-pac, tderc]
  seeds: 2
  steps: 2_000
  episodes: 2

description: An actor that cannot tell two states apart. Off-PAC ends at 1, and an emphasis at 2.

control:
  tasks: [AliasedStates-v0]
  methods: [off-pac, ace, gem, tdec, tderc]
  behaviour: task
  actor_inputs: [0]
  actor_hidden: []
  hidden: [16]
  seeds: 5
  steps: 48_000
  evaluations: 8
  episodes: 50
  excursions: 0
  envs: 40
  batch_size: 400
  # The critic and the emphasis must be accurate before the actor commits to either optimum.
  actor_lr: 0.003
  actor_period: 1
  critic_lr: 0.01
  target_rate: 1
  emphasis_lr: 3e-4
  schedule: constant

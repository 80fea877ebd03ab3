format: 2
control:
  kind: control
  tasks: [AliasedStates-v0]
  methods: [off-pac, ace, gem, tdec, tderc]
  seeds: [0, 1, 2, 3, 4]
  gamma: 0.99
  hidden: [16]
  emphasis_hidden: null
  critic_inputs: null
  critic_lr: 0.01
  emphasis_lr: 0.0003
  secondary_decay: 1.0
  target_rate: 1.0
  max_grad_norm: null
  critic: action
  critic_optimizer: td
  actor_lr: 0.003
  actor_period: 1
  entropy: 0.003
  actor_hidden: []
  actor_inputs: [0]
  max_kl: null
  steps: 48000
  evaluations: 8
  schedule: constant
  decay_share: 0.3
  envs: 40
  batch_size: 400
  replay_size: 1000000
  episodes: 50
  excursions: 0
  deterministic: false
  rollout_share: null
  behaviour: task
versions: {tdtorch: 0.1.0, torch: 2.16.0, lightning: 2.6.6, gymnasium: 1.4.0, mujoco: 4.2.0,
  numba: 0.68.1, numpy: 2.5.5, python: 3.14.8}

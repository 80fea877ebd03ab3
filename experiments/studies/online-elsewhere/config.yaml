format: 1
online:
  kind: online
  tasks: [InvertedPendulum-v5, Pendulum-v1, CartPole-v1]
  methods: [off-pac]
  seeds: [0]
  steps: 30000
  evaluations: 3
  gamma: 0.99
  envs: 5
  batch_size: 127
  replay_size: 1000000
  hidden: [128, 128]
  critic_lr: 0.001
  emphasis_lr: 5.0e-05
  secondary_decay: 1.0
  schedule: constant
  decay_share: 0.3
  episodes: 5
  rollout_share: null
  critic: action
  critic_optimizer: td
  target_rate: 0.02
  actor_lr: 0.001
  actor_period: 2
  entropy: 0.03
  excursions: 0
  behaviour: policy
  warm_up: 2000
  lookahead: 2
  pessimism: 0.4
  target_entropy: -0.5
ant:
  kind: online
  tasks: [Ant-v5]
  methods: [off-pac]
  seeds: [0]
  steps: 200000
  evaluations: 8
  gamma: 0.99
  envs: 5
  batch_size: 127
  replay_size: 1000000
  hidden: [128, 128]
  critic_lr: 0.001
  emphasis_lr: 5.0e-05
  secondary_decay: 1.0
  schedule: constant
  decay_share: 0.3
  episodes: 5
  rollout_share: null
  critic: action
  critic_optimizer: td
  target_rate: 0.02
  actor_lr: 0.001
  actor_period: 2
  entropy: 0.03
  excursions: 0
  behaviour: policy
  warm_up: 2000
  lookahead: 2
  pessimism: 0.4
  target_entropy: -0.5
versions: {tdtorch: 0.1.0, torch: 2.13.0+cpu, lightning: 2.6.6, gymnasium: 1.4.0,
  mujoco: 4.2.0, numba: 0.68.1, numpy: 2.4.6, python: 3.11.7}

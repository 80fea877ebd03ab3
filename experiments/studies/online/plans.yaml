# Each plan maps a variant's name to its tasks and to settings of ActorCritic(behaviour="policy").
# The full protocol, which needs a GPU.
full:
  default: &default
    tasks: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant27-v5]
    seeds: [0, 1, 2]
    steps: 100_000
    evaluations: 10
  wide: {<<: *default, hidden: [256, 256, 256], evaluations: 5}
  tdrc: &ablation {<<: *default, tasks: [HalfCheetah-v5, Walker2d-v5], evaluations: 5, critic_optimizer: tdrc}
  tderc: {<<: *ablation, critic_optimizer: td, methods: tderc}
  exponential: {<<: *ablation, critic_optimizer: td, schedule: exponential}
  long: {<<: *default, tasks: [Hopper-v5, Walker2d-v5], steps: 300_000}
  held-out: {<<: *default, tasks: [Ant-v5, Humanoid-v5], seeds: [0], steps: 200_000, evaluations: 4}
  classic: {<<: *default, tasks: [Pendulum-v1, InvertedPendulum-v5, CartPole-v1], steps: 10_000, evaluations: 2}
smoke:
  small: {tasks: [Ant27-v5], steps: 100, evaluations: 1, hidden: 4, episodes: 1, warm_up: 50}
one-seed:
  default: {<<: *default, seeds: [0]}
one-seed-classic:
  classic: {<<: *default, tasks: [Pendulum-v1, InvertedPendulum-v5, CartPole-v1], seeds: [0], steps: 10_000, evaluations: 2}

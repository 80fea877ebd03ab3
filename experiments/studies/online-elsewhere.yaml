description: The "mlp" online agent on four tasks outside its benchmark.

online:
  architecture: mlp
  tasks: [InvertedPendulum-v5, Pendulum-v1, CartPole-v1]
  steps: 30_000
  evaluations: 3

ant:
  kind: online
  architecture: mlp
  tasks: [Ant-v5]
  steps: 200_000
  evaluations: 8

description: The default agent, unchanged, on three tasks outside the MuJoCo study.

control:
  tasks: [Pendulum-v1, InvertedPendulum-v5, CartPole-v1]
  seeds: 3
  steps: 50_000
  evaluations: 2
  episodes: 5
  excursions: 0

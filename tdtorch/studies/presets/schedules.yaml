description: TD's final error against the horizon under each step-size schedule, beside fit and LSTD.

schedules:
  tasks: [random, random-p0.9, random-p0.99]
  methods: [constant, polynomial, harmonic, implicit, sqrt-horizon, tail-averaged, data-drop,
            mixing-averaged, projected-sqrt, projected-constant, projected-harmonic, exponential,
            regularized, fit, lstd]
  seeds: 10
  steps: 1_000_000
  evaluations: 7

description: Kolter's two states, where TD's fixed point has an error of 2.72 and ETD's of 0.0012.

tuned: &protocol
  kind: values
  tasks: [kolter]
  methods: [td, tdrc, etd, tderc]
  start: zero
  seeds: 10
  steps: 4_000_000
  evaluations: 40
  lr: [3.0e-2, 1.0e-2, 3.0e-3, 1.0e-3, 3.0e-4, 1.0e-4, 3.0e-5, 1.0e-5, 3.0e-6, 1.0e-6, 3.0e-7]

# TD passes the true values on the way to its fixed point, so tuning favours a step size that has not
# converged. This run is long enough to converge.
converged:
  <<: *protocol
  methods: [td]
  steps: 15_000_000
  lr: [0.005]

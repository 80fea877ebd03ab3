description: Values of Baird's problem, by TD weighted with each kind of emphasis.

values:
  tasks: [baird-original-p0.05, baird-one-hot-p0.05, baird-zero-hot-p0.05, baird-aliased-p0.05]
  methods: [td, etd, semi-gradient, gem, tdec, tderc]
  seeds: 30
  steps: 100_000
  evaluations: 50
  emphasis_lr: 0.025
  lr: [1.0e-1, 5.0e-2, 2.5e-2, 1.25e-2, 6.25e-3, 3.125e-3, 1.5625e-3, 7.8125e-4, 3.90625e-4,
       1.953125e-4, 9.765625e-5, 4.8828125e-5, 2.44140625e-5, 1.220703125e-5, 6.103515625e-6,
       3.0517578125e-6, 1.52587890625e-6, 7.62939453125e-7, 3.814697265625e-7, 1.9073486328125e-7]
  tuning_seeds: 10
  sensitivity: true

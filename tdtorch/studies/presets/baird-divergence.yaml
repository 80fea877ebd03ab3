description: Baird's problem at π(solid) ≥ 0.7, where the semi-gradient emphasis diverges and TDERC does not.

# The semi-gradient learner's mean update is unstable here. Tuning would only hide that behind a step
# too small to move, so all methods take the same one.
emphasis:
  tasks: [baird-original-p0.7, baird-original-p0.8, baird-original-p0.9]
  methods: [semi-gradient, gem, tdec, tderc]
  seeds: 30
  steps: 1_000_000
  evaluations: 50
  lr: [0.001]

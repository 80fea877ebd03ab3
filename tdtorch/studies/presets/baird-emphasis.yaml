description: Emphasis learning on Baird's problem, with sensitivity to the step size and to ξ.

p0.1: &protocol
  kind: emphasis
  tasks: [baird-original, baird-one-hot, baird-zero-hot, baird-aliased]
  methods: [follow-on, semi-gradient, gem, tdec, tderc]
  seeds: 30
  steps: 1_000_000
  evaluations: 50
  sensitivity: true
  other_decays: [0.01, 0.1, 10]

p0.3:
  <<: *protocol
  tasks: [baird-original-p0.3, baird-one-hot-p0.3, baird-zero-hot-p0.3, baird-aliased-p0.3]
  steps: 2_000_000

# From π(solid) = 0.7 on, the semi-gradient learner's mean update is unstable. Tuning would only
# hide that behind a step too small to move, so all methods take the same one.
p0.8:
  kind: emphasis
  tasks: [baird-original-p0.8]
  methods: [semi-gradient, gem, tdec, tderc]
  seeds: 30
  steps: 1_000_000
  evaluations: 50
  lr: [0.001]

format: 1
schedules:
  kind: schedules
  tasks: [random, random-p0.9, random-p0.99]
  methods: [constant, polynomial, harmonic, implicit, sqrt-horizon, tail-averaged,
    data-drop, mixing-averaged, projected-sqrt, projected-constant, projected-harmonic,
    exponential, regularized, fit, lstd]
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  steps: 1000000
  evaluations: 7
  lr: [8192.0, 4096.0, 2048.0, 1024.0, 512.0, 256.0, 128.0, 64.0, 32.0, 16.0, 8.0,
    4.0, 2.0, 1.0, 0.5, 0.25, 0.125, 0.0625, 0.03125, 0.015625, 0.0078125, 0.00390625,
    0.001953125, 0.0009765625, 0.00048828125, 0.000244140625, 0.0001220703125, 6.103515625e-05]
  tuning_seeds: 3
versions: {tdtorch: 0.1.0, torch: 2.13.0+cpu, lightning: 2.6.6, gymnasium: 1.4.0,
  mujoco: 4.2.0, numba: 0.68.1, numpy: 2.4.6, python: 3.11.7}

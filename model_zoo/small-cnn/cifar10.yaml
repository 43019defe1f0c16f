format: 1
name: small-cnn
description: Adversarially trained at 8/255. CIFAR-10 is by Alex Krizhevsky (2009).
architecture: small-cnn
dataset: cifar10
size: [32, 32]
channels: 3
mean: [0.495, 0.486, 0.448]
std: [0.246, 0.244, 0.262]
classes: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
recipe:
  method: pgd
  epochs: 16
  batch_size: 256
  split: official
  shift: 0.0625
  flip: true
  init: default
  optimizer: muon
  lr: 0.02
  momentum: 0.85
  weight_decay: 0.05
  schedule: linear
  milestones: [0.5, 0.75]
  warmup: 0.05
  norm: linf
  eps: 8/255
  eps_warmup: 0.1
  steps: 3
  noise: 2.0
  replays: 8
  trades_beta: 6.0
  awp: 0.0
  awp_start: 0.0
  ema: 0.995
  fsr: 0.0
  fsr_top: 1
  validation_samples: 1000
  validation_steps: 10
  precision: auto
  store_as: float16
seed: 0
run: 94bd72a7be788309
epoch: 13
checksum: 2678904f340fab1b05cda3b53f3ff96958b045b0b13e17e5ed3573dc60cdcf6a
clean_accuracy: 0.7543
samples: 10000
robustness:
- {attack: sieve, norm: linf, eps: 8/255, samples: 10000, accuracy: 0.4089}
cost: about 20 minutes on one core with bfloat16

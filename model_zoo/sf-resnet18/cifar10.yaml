format: 1
name: sf-resnet18
description: No defence, on the official split. CIFAR-10 is by Alex Krizhevsky (2009).
architecture: sf-resnet18
dataset: cifar10
size: [96, 96]
channels: 3
classes: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
recipe:
  method: standard
  epochs: 4
  batch_size: 400
  split: official
  shift: 0.0625
  flip: true
  init: default
  optimizer: muon
  lr: 0.02
  momentum: 0.85
  weight_decay: 0.03
  schedule: linear
  milestones: [0.5, 0.75]
  warmup: 0.05
  norm: linf
  eps: '0.01'
  eps_warmup: 0.0
  steps: 10
  noise: 2.0
  replays: 8
  trades_beta: 6.0
  awp: 0.0
  awp_start: 0.0
  ema: 0.0
  fsr: 0.0
  fsr_top: 1
  validation_samples: 1000
  validation_steps: 10
  precision: auto
  store_as: float16
seed: 0
run: 7fb369afa512f749
epoch: 4
checksum: 42cbb97382eefe465be0a1332d291632ba881ad3bbdc5072bcd6d614aa6702a7
clean_accuracy: 0.8141
samples: 10000
robustness:
- {attack: sieve, norm: linf, eps: '0.01', samples: 1000, accuracy: 0.036}
cost: about 12 minutes on one core with bfloat16

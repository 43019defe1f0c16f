format: 1
name: trained
architecture: wrn-10-1
dataset: digits
size: [8, 8]
channels: 3
mean: [0.306, 0.306, 0.306]
std: [0.376, 0.376, 0.376]
classes: 10
recipe:
  method: standard
  epochs: 8
  batch_size: 128
  split: official
  image_size: 8x8
  shift: 0.0
  flip: false
  init: default
  optimizer: adam
  lr: 0.001
  momentum: 0.9
  weight_decay: 0.05
  schedule: linear
  milestones: [0.5, 0.75]
  warmup: 0.1
  norm: linf
  eps: 8/255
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
run: 9755c96f61f94553
epoch: 8
checksum: ff2ff9923632b443759d6581c605f1a7a012b9beb3bc51d25a8efb2e72bef0e7
clean_accuracy: 0.9749303621169917
samples: 359

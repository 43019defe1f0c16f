format: 1
name: cifar-resnet18-at-fsr
description: FSR paper, Table 3
architecture: cifar-resnet18
dataset: svhn
size: [32, 32]
channels: 3
classes: 10
recipe: {base: pgd-at, step_size: 1/255, fsr: 0.01}
seed: 0
cost: 370 PFLOP, by estimate 11 days on two cores

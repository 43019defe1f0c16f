format: 1
name: wideresnet-awp-fsr
description: FSR paper, Table 6
architecture: wrn-34-10
dataset: cifar10
size: [32, 32]
channels: 3
classes: 10
recipe: {base: pgd-at-awp, fsr: 0.01}
seed: 0
cost: 3,400 PFLOP, by estimate 98 days on two cores

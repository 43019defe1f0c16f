format: 1
name: cifar-resnet18-trades
description: FSR paper, Table 2
architecture: cifar-resnet18
dataset: cifar100
size: [32, 32]
channels: 3
classes: 100
recipe: {base: trades}
seed: 0
cost: 180 PFLOP, by estimate 5.1 days on two cores

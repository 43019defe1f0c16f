format: 1
name: cifar-resnet18-trades
description: FSR paper, Table 3
architecture: cifar-resnet18
dataset: svhn
size: [32, 32]
channels: 3
classes: 10
recipe: {base: trades, step_size: 1/255}
seed: 0
cost: 260 PFLOP, by estimate 7.5 days on two cores

format: 1
name: sf-densenet
description: SF-CNN paper, Table 1
architecture: sf-densenet
dataset: cifar10
split: 80/10/10
size: [96, 96]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 0.74 PFLOP, by estimate 31 minutes on two cores

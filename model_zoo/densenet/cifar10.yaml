format: 1
name: densenet
description: SF-CNN paper, Table 1
architecture: densenet
dataset: cifar10
split: 80/10/10
size: [96, 96]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 4.5 PFLOP, by estimate 3.1 hours on two cores

format: 1
name: sf-efficientnet
description: SF-CNN paper, Table 1
architecture: sf-efficientnet
dataset: cifar10
split: 80/10/10
size: [96, 96]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 11 PFLOP, by estimate 7.7 hours on two cores

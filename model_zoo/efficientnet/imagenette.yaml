format: 1
name: efficientnet
description: SF-CNN paper, Table 1
architecture: efficientnet
dataset: imagenette
split: 80/10/10
size: [256, 256]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 14 PFLOP, by estimate 9.4 hours on two cores

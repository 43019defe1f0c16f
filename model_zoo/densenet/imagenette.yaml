format: 1
name: densenet
description: SF-CNN paper, Table 1
architecture: densenet
dataset: imagenette
split: 80/10/10
size: [256, 256]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 7.1 PFLOP, by estimate 5 hours on two cores

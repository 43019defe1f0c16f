format: 1
name: sf-densenet
description: SF-CNN paper, Table 1
architecture: sf-densenet
dataset: imagenette
split: 80/10/10
size: [256, 256]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 1.1 PFLOP, by estimate 46 minutes on two cores

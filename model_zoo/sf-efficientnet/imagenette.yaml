format: 1
name: sf-efficientnet
description: SF-CNN paper, Table 1
architecture: sf-efficientnet
dataset: imagenette
split: 80/10/10
size: [256, 256]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 18 PFLOP, by estimate 12 hours on two cores

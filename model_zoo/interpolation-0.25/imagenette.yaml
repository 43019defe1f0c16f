format: 1
name: interpolation-0.25
description: SF-CNN paper, Table 6
architecture: interpolation:alpha=0.25
dataset: imagenette
split: 80/10/10
size: [256, 256]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 2.2 PFLOP, by estimate 1.5 hours on two cores

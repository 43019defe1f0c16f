format: 1
name: substitution-lowest-12
description: 'SF-CNN paper, Table 7: the lowest 12 of 192 kernels are fixed'
architecture: substitution:beta=1/16
dataset: imagenette
split: 80/10/10
size: [256, 256]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 2.2 PFLOP, by estimate 1.5 hours on two cores

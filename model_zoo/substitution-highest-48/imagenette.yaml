format: 1
name: substitution-highest-48
description: 'SF-CNN paper, Section 5.2.2: the highest 48 of 192 kernels are fixed'
architecture: substitution:beta=1/4,frequencies=highest
dataset: imagenette
split: 80/10/10
size: [256, 256]
channels: 3
classes: 10
recipe: {base: sf-paper}
seed: 0
cost: 2.2 PFLOP, by estimate 1.5 hours on two cores

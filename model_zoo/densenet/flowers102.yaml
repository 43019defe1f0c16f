format: 1
name: densenet
description: SF-CNN paper, Table 1
architecture: densenet
dataset: flowers102
split: 80/10/10
size: [320, 320]
channels: 3
classes: 102
recipe: {base: sf-paper}
seed: 0
cost: 6.8 PFLOP, by estimate 4.7 hours on two cores

format: 1
name: vgg11
description: SF-CNN paper, Table 1
architecture: vgg11
dataset: flowers102
split: 80/10/10
size: [320, 320]
channels: 3
classes: 102
recipe: {base: sf-paper}
seed: 0
cost: 18 PFLOP, by estimate 13 hours on two cores

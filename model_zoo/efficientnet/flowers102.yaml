format: 1
name: efficientnet
description: SF-CNN paper, Table 1
architecture: efficientnet
dataset: flowers102
split: 80/10/10
size: [320, 320]
channels: 3
classes: 102
recipe: {base: sf-paper}
seed: 0
cost: 13 PFLOP, by estimate 9 hours on two cores

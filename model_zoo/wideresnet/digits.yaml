format: 1
name: wideresnet
architecture: wideresnet
dataset: digits
size: [8, 8]
channels: 3
classes: 10
recipe: {base: digits}
seed: 0
cost: a few seconds on two cores
on_first_use: true

format: 1
name: wideresnet
architecture: wideresnet
dataset: digits
size: [8, 8]
channels: 3
classes: 10
recipe: {base: digits, epochs: 2, batch_size: 32}
seed: 0
cost: about 35 s on one core with bfloat16
on_first_use: true

format: 1
name: efficientnet
architecture: efficientnet
dataset: digits
size: [32, 32]
channels: 3
classes: 10
recipe: {base: digits, epochs: 2, batch_size: 32}
seed: 0
cost: about 60 s on one core with bfloat16
on_first_use: true

format: 1
name: sf-efficientnet
architecture: sf-efficientnet
dataset: digits
size: [32, 32]
channels: 3
classes: 10
recipe: {base: digits, epochs: 1, batch_size: 32}
seed: 0
cost: about 35 s on one core with bfloat16
on_first_use: true

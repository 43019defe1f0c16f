format: 1
name: vgg11
architecture: vgg11
dataset: digits
size: [32, 32]
channels: 3
classes: 10
recipe: {base: digits, epochs: 4, lr: 0.0004}
seed: 0
cost: about 25 s on one core with bfloat16
on_first_use: true

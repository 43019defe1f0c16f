format: 1
name: mine
architecture: /STORED/project/nets.py:linear
dataset: digits
size: [8, 8]
channels: 1
mean: [0.25]
std: [0.5]
classes: 10
checksum: 5f889045a2e3829769ff48600b9decfc63a6f34618e2d189143cdc0c6e9ac31a
clean_accuracy: 0.9944289693593314
samples: 359

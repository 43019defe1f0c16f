# The SF-CNN paper (Liao et al.): Glorot initialisation, Adam with its defaults, and an 80/10/10 split of the pooled images.
# The paper gives no number of epochs or batch size, and names no augmentation.
method: standard
epochs: 30
batch_size: 128
split: 80/10/10
shift: 0
flip: false
init: glorot
optimizer: adam
lr: 0.001
schedule: constant
eps: 0.01
adapt: true # to a short run

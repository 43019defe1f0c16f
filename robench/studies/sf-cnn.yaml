# The experiments of Liao, Yeh, Chen and Chen, "Evaluating Adversarial Robustness in the Spatial Frequency Domain".
# docs/studies.md explains the keys, and docs/sf-cnn.md has the findings.
format: 1
name: sf-cnn
title: Spatial-frequency CNNs
notes:
  - The paper gives no number of epochs or batch size, and no step size for its frequency and transfer attacks.
    Those are robench's choices at every size.
  - PGD has the paper's steps, but a loss whose gradient does not vanish on confident logits, so it may be stronger than the paper's own code.

training: {recipe: sf-paper, adapt: false}
models:
  vgg11:
  sf-vgg11:
  resnet18:
  sf-resnet18:
  efficientnet:
  sf-efficientnet:
  densenet:
  sf-densenet:
  c88-resnet18:
  alpha=1/4: {arch: "interpolation:alpha=1/4"}
  alpha=1/2: {arch: "interpolation:alpha=1/2"}
  alpha=3/4: {arch: "interpolation:alpha=3/4"}
  beta=1/64: {arch: "substitution:beta=1/64"}
  beta=1/16: {arch: "substitution:beta=1/16"}
  beta=1/4: {arch: "substitution:beta=1/4"}
  highest 1/4: {arch: "substitution:beta=1/4,frequencies=highest"}
  resnet18-free: &free {arch: resnet18, recipe: free-at, eps: 0.03, split: 80/10/10}
  sf-resnet18-free: {<<: *free, arch: sf-resnet18}

compare:
  - [sf-vgg11, vgg11]
  - [sf-resnet18, resnet18]
  - [sf-efficientnet, efficientnet]
  - [sf-densenet, densenet]
  - [sf-resnet18, c88-resnet18]
  - [alpha=1/2, c88-resnet18]
  - [beta=1/64, c88-resnet18]
  - [beta=1/4, highest 1/4]
  - [sf-resnet18-free, resnet18-free]

measures:
  Clean: {read: attack.clean_accuracy}
  Pixel PGD: &pgd {attack: pgd, steps: 100, random_start: false, eps: [0.003, 0.01], step_size: [0.001, 0.003]}
  Larger PGD: {<<: *pgd, eps: 0.03, step_size: 0.01}
  Frequency PGD: {<<: *pgd, norm: dct}
  From VGG11: &transfer {<<: *pgd, source: vgg11, eps: [0.03, 0.1, 0.2, 0.3], step_size: null}
  From SF-VGG11: {<<: *transfer, source: sf-vgg11}
  # Table 5 reads six values from one set of examples.
  Attacked: &attacked {<<: *pgd, eps: 0.01, step_size: 0.003, read: spectrum.attacked_accuracy}
  Attacked high: {<<: *attacked, read: spectrum.attacked_high_accuracy}
  Attacked low: {<<: *attacked, read: spectrum.attacked_low_accuracy}
  Whole: {<<: *attacked, read: spectrum.clean_accuracy}
  High: {<<: *attacked, read: spectrum.clean_high_accuracy}
  Low: {<<: *attacked, read: spectrum.clean_low_accuracy}
  Frequency attack detected: &frequency {<<: *pgd, norm: dct, eps: 0.003, step_size: 0.001, read: detect.accuracy}
  Frequency noise flagged: {<<: *frequency, read: detect.noise_fpr}
  Pixel attack detected: {<<: *attacked, read: detect.accuracy}
  Pixel noise flagged: {<<: *attacked, read: detect.noise_fpr}
  # For the figures.
  In pixels: &picture {<<: *pgd, eps: 0.01, step_size: 0.003, samples: 4}
  In frequencies: {<<: *picture, norm: dct}
  Made on VGG11: {<<: *transfer, eps: [0.1, 0.2, 0.3], samples: 4}
  Made on SF-VGG11: {<<: *transfer, eps: [0.1, 0.2, 0.3], samples: 4, source: sf-vgg11}

tables:
  Table 1 Imagenette: &table1
    title: accuracy under PGD on pixels
    dataset: imagenette
    measures: [Clean, Pixel PGD]
    paper:
      sf-vgg11: [78.8, 63.6, 33.8]
      vgg11: [78.6, 60.2, 21.0]
      sf-resnet18: [80.8, 67.2, 31.4]
      resnet18: [80.2, 57.6, 14.4]
      sf-efficientnet: [74.0, 58.2, 21.6]
      efficientnet: [74.0, 45.4, 2.8]
      sf-densenet: [78.2, 61.2, 28.2]
      densenet: [78.2, 60.2, 25.6]
  Table 1 CIFAR-10:
    <<: *table1
    dataset: cifar10
    paper:
      sf-vgg11: [78.6, 62.2, 42.0]
      vgg11: [79.0, 61.4, 27.8]
      sf-resnet18: [78.0, 62.7, 26.4]
      resnet18: [78.0, 60.8, 24.1]
      sf-efficientnet: [77.0, 52.9, 8.6]
      efficientnet: [79.8, 26.8, 0.2]
      sf-densenet: [77.1, 58.4, 18.5]
      densenet: [79.2, 19.6, 0.8]
  Table 1 Flowers102:
    <<: *table1
    dataset: flowers102
    paper:
      sf-vgg11: [70.1, 54.7, 24.5]
      vgg11: [70.9, 0.0, 0.0]
      sf-resnet18: [75.1, 61.7, 29.7]
      resnet18: [74.0, 58.9, 16.4]
      sf-efficientnet: [80.1, 55.2, 10.0]
      efficientnet: [81.2, 43.8, 3.4]
      sf-densenet: [73.0, 60.8, 32.6]
      densenet: [71.4, 53.9, 14.8]
  Table 2 Imagenette: &table2
    title: accuracy under PGD on frequencies
    dataset: imagenette
    measures: Frequency PGD
    paper:
      sf-vgg11: [1.0, 0.0]
      vgg11: [0.0, 0.0]
      sf-resnet18: [5.6, 0.0]
      resnet18: [0.0, 0.0]
      sf-efficientnet: [8.8, 0.2]
      efficientnet: [0.0, 0.0]
      sf-densenet: [5.4, 0.2]
      densenet: [0.6, 0.0]
      c88-resnet18: [~, ~]
  Table 2 CIFAR-10:
    <<: *table2
    dataset: cifar10
    paper:
      sf-vgg11: [11.5, 0.0]
      vgg11: [0.0, 0.0]
      sf-resnet18: [17.5, 0.1]
      resnet18: [0.0, 0.0]
      sf-efficientnet: [1.5, 0.0]
      efficientnet: [0.0, 0.0]
      sf-densenet: [0.0, 0.0]
      densenet: [0.0, 0.0]
      c88-resnet18: [~, ~]
  Table 2 Flowers102:
    <<: *table2
    dataset: flowers102
    paper:
      sf-vgg11: [6.5, 3.4]
      vgg11: [0.0, 0.0]
      sf-resnet18: [21.5, 0.0]
      resnet18: [0.0, 0.0]
      sf-efficientnet: [29.2, 0.1]
      efficientnet: [0.1, 0.0]
      sf-densenet: [49.5, 5.6]
      densenet: [0.0, 0.0]
  Table 3:
    title: accuracy on adversarial examples transferred from VGG11
    dataset: imagenette
    measures: From VGG11
    notes: &transfer-notes
      - The paper has no results for C88 or for ε = 0.03. An image counts as robust only if it is also classified correctly before the attack.
    paper:
      sf-vgg11: [~, 73.8, 57.8, 44.2]
      vgg11: [~, 0.0, 0.0, 0.0]
      sf-resnet18: [~, 72.2, 49.0, 31.2]
      resnet18: [~, 52.2, 26.6, 16.0]
      sf-efficientnet: [~, 65.8, 42.2, 19.4]
      efficientnet: [~, 63.6, 39.0, 16.8]
      sf-densenet: [~, 72.8, 60.2, 40.8]
      densenet: [~, 60.8, 24.8, 11.8]
      c88-resnet18: [~, ~, ~, ~]
  Table 4:
    title: accuracy on adversarial examples transferred from SF-VGG11
    dataset: imagenette
    measures: From SF-VGG11
    notes: *transfer-notes
    paper:
      sf-vgg11: [~, 0.0, 0.0, 0.0]
      vgg11: [~, 61.0, 25.8, 17.0]
      sf-resnet18: [~, 73.8, 58.8, 38.2]
      resnet18: [~, 69.2, 37.0, 14.6]
      sf-efficientnet: [~, 64.6, 61.4, 56.2]
      efficientnet: [~, 72.8, 59.0, 41.2]
      sf-densenet: [~, 72.0, 66.0, 58.4]
      densenet: [~, 68.6, 35.6, 17.4]
      c88-resnet18: [~, ~, ~, ~]
  Table 5:
    title: accuracy on whole images, on each block's mean (low) and on the rest (high)
    dataset: imagenette
    measures: [Whole, High, Low, Attacked, Attacked high, Attacked low]
    notes:
      - The paper's 47.2 for SF under attack disagrees with its Tables 1 and 6, which have 31.4 and 31.2.
    paper:
      sf-resnet18: [80.8, 25.8, 54.6, 47.2, 20.3, 39.9]
      c88-resnet18: [79.6, 42.9, 49.0, 5.8, 14.3, 45.2]
  Table 6:
    title: the first layer between C88 (α = 0) and SF (α = 1)
    dataset: imagenette
    measures: [Clean, Pixel PGD]
    paper:
      c88-resnet18: [79.6, 47.2, 5.8]
      alpha=1/4: [78.8, 60.0, 21.2]
      alpha=1/2: [78.2, 62.4, 24.0]
      alpha=3/4: [79.0, 64.8, 28.8]
      sf-resnet18: [80.8, 67.2, 31.2]
  Table 7:
    title: a fraction β of C88's kernels replaced by SF's
    dataset: imagenette
    measures: [Clean, Pixel PGD]
    paper:
      c88-resnet18: [79.6, 47.2, 5.8]
      beta=1/64: [79.4, 65.8, 26.4]
      beta=1/16: [78.6, 65.6, 26.8]
      beta=1/4: [78.6, 66.0, 30.8]
      sf-resnet18: [80.8, 67.2, 31.2]
      highest 1/4: [~, 54.4, 10.1]
  Table 8:
    title: after free adversarial training
    dataset: imagenette
    measures: [Clean, Pixel PGD, Larger PGD]
    paper:
      sf-resnet18-free: [76.2, 72.2, 65.4, 38.0]
      resnet18-free: [76.2, 72.2, 63.4, 32.0]
  Detector Imagenette: &detector
    title: detection accuracy, and the false positive rate on random noise as large as the attack
    dataset: imagenette
    measures: [Frequency attack detected, Frequency noise flagged, Pixel attack detected, Pixel noise flagged]
    paper:
      sf-vgg11: &all-detected [100, ~, 100, ~]
      vgg11: *all-detected
      sf-resnet18: *all-detected
      resnet18: *all-detected
      sf-efficientnet: *all-detected
      efficientnet: *all-detected
      sf-densenet: *all-detected
      densenet: *all-detected
  Detector CIFAR-10: {<<: *detector, dataset: cifar10}
  Detector Flowers102: {<<: *detector, dataset: flowers102}

figures:
  Figure 2:
    title: attacks on pixels and on frequencies
    plot: examples
    dataset: imagenette
    models: sf-resnet18
    measures: [In pixels, In frequencies]
  Figure 3: &attention
    title: Grad-CAM under a transfer attack of increasing ε
    plot: grad-cam
    dataset: imagenette
    models: [resnet18, sf-resnet18]
    measures: Made on VGG11
  Figure 4: {<<: *attention, measures: Made on SF-VGG11}
  Figure 5:
    title: images rebuilt from low and from high frequencies
    plot: bands
    dataset: imagenette
    models: sf-resnet18
    measures: In pixels
  Figure 6a: &layers
    title: similarity of clean and attacked features, layer by layer
    plot: layers
    dataset: imagenette
    models: [c88-resnet18, alpha=1/4, alpha=1/2, alpha=3/4, sf-resnet18]
    measures: Attacked
  Figure 6b: {<<: *layers, models: [c88-resnet18, beta=1/64, beta=1/16, beta=1/4, sf-resnet18]}
  Figure 8:
    title: histograms of DCT coefficients and of pixels, and the detector's results
    plot: histograms
    dataset: imagenette
    models: sf-resnet18
    measures: [Pixel attack detected, Frequency attack detected]

sizes:
  reduced:
    data: {cifar10: cifar10, imagenette: cifar10}
    skip: [Table 1 Imagenette, Table 2 Imagenette, Detector Imagenette]
    training: {epochs: 3, schedule: linear, validation_samples: 250, validation_steps: 3}
    models:
      # These two cost the most, and serve mainly as sources. Without batch norm they need a lower learning rate and a warm-up.
      sf-vgg11: &source {epochs: 1, lr: 0.0003, batch_size: 64, warmup: 0.1, init: default, test_samples: 50}
      vgg11: {<<: *source, samples: 24000}
      resnet18:
      sf-resnet18:
      c88-resnet18:
      alpha=1/2:
      beta=1/64:
    samples: 500
    measures:
      From VGG11: &short {steps: 10, samples: 300}
      From SF-VGG11: *short
      Attacked: *short
      Attacked high: *short
      Attacked low: *short
      Whole: *short
      High: *short
      Low: *short
      Frequency attack detected: *short
      Frequency noise flagged: *short
      Pixel attack detected: *short
      Pixel noise flagged: *short
  smoke:
    notes: [This size only shows that the study runs. Its results say nothing about the paper.]
    data: {imagenette: digits}
    training:
      {arch: wrn-10-1, image_size: 8, epochs: 1, batch_size: 32, lr: 0.01, samples: 320, validation_samples: 20,
       validation_steps: 1}
    models:
      vgg11:
      sf-vgg11: {seeds: [1]}
      sf-resnet18: {seeds: [2]}
      # The one network with a real SF layer is in the fewest tables, since it costs the most.
      beta=1/64: {arch: "substitution:beta=1/64", lr: 0.001, samples: 64, test_samples: 2}
      resnet18-free: {samples: 160, replays: 2}
    samples: 20
    measures:
      Larger PGD: &tiny {steps: 3, samples: 8}
      Pixel PGD: {<<: *tiny, eps: 0.01, step_size: 0.003}
      Frequency PGD: {<<: *tiny, eps: 0.003, step_size: 0.001}
      From VGG11: &tiny-transfer {<<: *tiny, eps: 0.1}
      From SF-VGG11: *tiny-transfer
      Attacked: *tiny
      Attacked high: *tiny
      Attacked low: *tiny
      Whole: *tiny
      High: *tiny
      Low: *tiny
      Frequency attack detected: &detectable {steps: 3}
      Frequency noise flagged: *detectable
      Pixel attack detected: *detectable
      Pixel noise flagged: *detectable
      In pixels: &one {steps: 3, samples: 1}
      In frequencies: *one
      Made on VGG11: &one-radius {<<: *one, eps: 0.1}
      Made on SF-VGG11: *one-radius

# The experiments of "Delving into Feature Space: Improving Adversarial Robustness by Feature Spectral Regularization".
# docs/studies.md explains the keys, and docs/fsr.md has the findings.
format: 1
name: fsr
title: Feature spectral regularisation
notes:
  - The paper does not say over how many epochs FSR's weight rises. Here it is a tenth of the run, at every size.
  - The best checkpoint is chosen on validation images held out of training, by CW∞. The paper chooses it on the test images, by PGD.
  - The paper repeats only Tables 9 to 11 over several seeds. Here every table uses all of the seeds.

training: {arch: cifar-resnet18, recipe: pgd-at, adapt: false, seeds: [0, 1, 2, 3, 4]}
training_on:
  svhn: {step_size: 1/255}
models:
  standard: {method: standard}
  standard+fsr: {method: standard, fsr: 0.01}
  at:
  at+fsr: {fsr: 0.01}
  trades: {recipe: trades}
  trades+fsr: {recipe: trades, fsr: 0.01}
  awp: {recipe: pgd-at-awp}
  awp+fsr: {recipe: pgd-at-awp, fsr: 0.01}
  wide at: {arch: wrn-34-10}
  wide at+fsr: {arch: wrn-34-10, fsr: 0.01}
  wide awp: {arch: wrn-34-10, recipe: pgd-at-awp}
  wide awp+fsr: {arch: wrn-34-10, recipe: pgd-at-awp, fsr: 0.01}
  beta=0.005: {fsr: 0.005}
  beta=0.02: {fsr: 0.02}
  beta=0.06: {fsr: 0.06}
  k=2: {fsr: 0.01, fsr_top: 2}
  k=4: {fsr: 0.01, fsr_top: 4}
  k=8: {fsr: 0.01, fsr_top: 8}
  k=12: {fsr: 0.01, fsr_top: 12}
  k=16: {fsr: 0.01, fsr_top: 16}
  substitute: {seeds: [100]}

compare:
  - [standard+fsr, standard]
  - [at+fsr, at]
  - [trades+fsr, trades]
  - [awp+fsr, awp]
  - [wide at+fsr, wide at]
  - [wide awp+fsr, wide awp]

measures:
  Clean: {read: attack.clean_accuracy}
  Calibration error: {read: attack.clean_calibration_error, checkpoint: last}
  FGSM: &fgsm {attack: fgsm, eps: 8/255}
  PGD-20: &pgd {attack: pgd, eps: 8/255, steps: 20, restarts: 5}
  CW: &cw {<<: *pgd, attack: cw}
  AutoAttack: {attack: autoattack, eps: 8/255}
  Black-box FGSM: {<<: *fgsm, source: substitute}
  Black-box PGD-20: &black-box {attack: pgd, eps: 8/255, steps: 20, source: substitute}
  Black-box CW: {<<: *black-box, attack: cw}
  FGSM last: {<<: *fgsm, checkpoint: last}
  PGD-20 last: {<<: *pgd, checkpoint: last}
  CW last: {<<: *cw, checkpoint: last}
  Small FGSM: {attack: fgsm, eps: [1/255, 2/255, 3/255, 4/255, 5/255]}
  # For spectra.
  FGSM at 4: {attack: fgsm, eps: 4/255}
  PGD at 4: &spectral {attack: pgd, eps: 4/255, steps: 10, step_size: 0.4/255}
  CW at 4: {<<: *spectral, attack: cw}

tables:
  Table 1: &main
    title: white-box and black-box attacks on the best checkpoint
    dataset: cifar10
    measures: [Clean, FGSM, PGD-20, CW, Black-box FGSM, Black-box PGD-20, Black-box CW, AutoAttack]
    paper:
      at: [82.02, 57.08, 51.63, 50.28, 63.63, 61.12, 61.36, 48.13]
      at+fsr: [82.18, 57.45, 52.24, 51.25, 63.74, 61.25, 61.63, 48.71]
      trades: [83.80, 57.93, 51.02, 49.53, 65.34, 62.94, 62.68, 48.12]
      trades+fsr: [84.64, 58.54, 51.66, 50.00, 65.98, 63.60, 63.40, 48.66]
  Table 2:
    <<: *main
    dataset: cifar100
    paper:
      at: [55.57, 30.86, 27.62, 25.93, 41.50, 40.94, 42.27, 23.74]
      at+fsr: [54.57, 32.16, 29.18, 26.90, 41.93, 41.42, 42.69, 24.79]
      trades: [55.38, 29.77, 26.31, 23.58, 40.76, 39.98, 41.31, 22.65]
      trades+fsr: [57.55, 32.16, 28.49, 24.99, 42.57, 41.91, 43.22, 23.82]
  Table 3:
    <<: *main
    dataset: svhn
    paper:
      at: [89.95, 59.41, 47.68, 44.84, 67.24, 62.09, 63.57, 41.83]
      at+fsr: [88.56, 59.02, 51.17, 47.72, 67.39, 62.72, 64.54, 44.14]
      trades: [92.42, 68.60, 58.27, 55.31, 73.13, 68.90, 70.11, 52.54]
      trades+fsr: [92.69, 69.82, 59.22, 55.69, 73.35, 69.32, 70.60, 52.79]
  Table 4 CIFAR-10: &last
    title: the last checkpoint
    dataset: cifar10
    measures: [PGD-20 last, CW last]
    paper: {at: [43.65, 44.17], at+fsr: [44.91, 44.79], trades: [50.85, 49.66], trades+fsr: [51.15, 49.54]}
  Table 4 CIFAR-100:
    <<: *last
    dataset: cifar100
    paper: {at: [19.94, 20.46], at+fsr: [22.46, 21.12], trades: [26.32, 23.44], trades+fsr: [28.43, 24.68]}
  Table 4 SVHN:
    <<: *last
    dataset: svhn
    paper: {at: [41.94, 43.35], at+fsr: [44.04, 44.25], trades: [57.99, 55.05], trades+fsr: [59.11, 59.13]}
  Table 5:
    title: with adversarial weight perturbation (AWP)
    dataset: cifar10
    measures: &white-box [Clean, FGSM, PGD-20, CW, AutoAttack]
    paper:
      awp: [80.23, 59.03, 55.13, 51.38, 49.48]
      awp+fsr: [80.63, 59.11, 55.13, 51.99, 49.93]
  Table 6:
    title: WideResNet-34-10, best and last checkpoints
    dataset: cifar10
    measures: [FGSM, FGSM last, PGD-20, PGD-20 last, CW, CW last]
    paper:
      wide at: [61.85, 57.69, 55.10, 47.46, 53.54, 48.12]
      wide at+fsr: [62.22, 59.12, 54.93, 47.89, 53.98, 48.32]
      wide awp: [63.64, 63.96, 58.17, 57.09, 55.81, 55.11]
      wide awp+fsr: [64.19, 63.59, 58.23, 58.01, 55.99, 56.25]
  Table 7:
    title: FSR's weight β, which is 0 for at and 0.01 for at+fsr
    dataset: cifar10
    measures: [Clean, PGD-20, CW]
    notes:
      - The paper's CW result for β = 0.01 is 50.77 here and 51.25 in its Table 1.
    paper:
      at: [82.02, 51.63, 50.28]
      beta=0.005: [81.96, 52.42, 51.04]
      at+fsr: [82.18, 52.24, 50.77]
      beta=0.02: [81.84, 52.77, 51.21]
      beta=0.06: [81.74, 52.21, 50.75]
  Table 8:
    title: FSR without adversarial training
    dataset: cifar10
    measures: [Clean, Small FGSM]
    paper:
      standard: [~, 65.74, 54.61, 49.55, 46.96, 44.69]
      standard+fsr: [~, 70.01, 59.19, 53.68, 49.71, 46.61]
  Table 9: &repeated
    title: mean and standard deviation over seeds
    dataset: cifar10
    measures: *white-box
    paper:
      at: [82.14±0.24, 57.38±0.37, 51.52±0.19, 50.52±0.28, 48.07±0.14]
      at+fsr: [82.57±0.36, 58.02±0.52, 52.12±0.16, 51.36±0.17, 48.91±0.17]
      trades: [83.73±0.06, 58.09±0.14, 51.10±0.10, 49.67±0.13, 48.18±0.13]
      trades+fsr: [84.08±0.48, 58.43±0.10, 51.66±0.05, 50.00±0.08, 48.62±0.17]
  Table 10:
    <<: *repeated
    dataset: cifar100
    paper:
      at: [55.63±0.06, 30.87±0.12, 27.62±0.20, 26.14±0.18, 23.93±0.17]
      at+fsr: [54.58±0.05, 32.16±0.14, 29.01±0.26, 26.88±0.37, 24.76±0.14]
      trades: [56.03±0.65, 29.84±0.07, 26.22±0.25, 23.83±0.32, 22.81±0.20]
      trades+fsr: [57.64±0.16, 32.10±0.08, 28.38±0.15, 25.14±0.21, 23.85±0.17]
  Table 11:
    <<: *repeated
    dataset: svhn
    paper:
      at: [90.16±0.21, 59.94±0.47, 47.86±0.21, 45.24±0.38, 42.00±0.20]
      at+fsr: [89.37±0.75, 59.79±0.77, 50.86±0.38, 47.85±0.24, 44.41±0.24]
      trades: [92.48±0.11, 68.73±0.15, 58.82±0.34, 55.48±0.21, 52.56±0.06]
      trades+fsr: [92.39±0.35, 69.72±0.29, 59.04±0.22, 55.64±0.07, 52.78±0.28]
  Table 12:
    title: the k largest eigenvalues suppressed, where at+fsr is k = 1
    dataset: cifar10
    measures: AutoAttack
    paper: {at+fsr: [48.71], k=2: [48.95], k=4: [49.02], k=8: [49.17], k=12: [48.55], k=16: [48.14]}
  Figure 9b:
    title: calibration without adversarial training
    dataset: cifar10
    measures: Calibration error
    paper: {standard: [2.97], standard+fsr: [1.18]}

figures:
  Figure 2:
    title: eigenvalues of the features
    plot: eigenvalues
    dataset: cifar10
    models: [standard, at, at+fsr]
    measures: PGD at 4
  Figure 4 CIFAR-10: &variation
    title: how far attacks move the features along each eigenvector
    plot: variation
    dataset: cifar10
    models: [standard, at]
    measures: [FGSM at 4, PGD at 4, CW at 4]
  Figure 4 SVHN: {<<: *variation, dataset: svhn}
  Figure 5 CIFAR-10: &flattened
    title: eigenvalues with and without FSR
    plot: eigenvalues
    dataset: cifar10
    models: [at, at+fsr]
    measures: PGD at 4
  Figure 5 CIFAR-100: {<<: *flattened, dataset: cifar100}
  Figure 5 SVHN: {<<: *flattened, dataset: svhn}
  Figure 9a:
    title: calibration during training
    plot: calibration
    dataset: cifar10
    models: [standard, standard+fsr]
    notes: [The paper measures it on the test images instead.]

sizes:
  reduced:
    data: {cifar10: cifar10}
    skip: AutoAttack
    notes:
      - The optimiser is Muon, since a few epochs of the paper's SGD leave a network with FSR far from converged.
    training:
      {arch: small-cnn, seeds: [0, 1, 2], epochs: 5, steps: 3, optimizer: muon, lr: 0.015, momentum: 0.85,
       weight_decay: 0.05, schedule: linear, warmup: 0.05, validation_samples: 500}
    models:
      standard: {seeds: [0]}
      standard+fsr: {seeds: [0]}
      at:
      at+fsr:
      substitute: {model: small-cnn}
    samples: 5000
    measures:
      PGD-20: &once {restarts: 1}
      CW: *once
      PGD-20 last: *once
      CW last: *once
      Small FGSM: {samples: 1000}
      FGSM at 4: &spectra {samples: 2000}
      PGD at 4: *spectra
      CW at 4: *spectra
  smoke:
    notes: [This size only shows that the study runs. Its results say nothing about the paper.]
    data: {cifar10: digits}
    skip: AutoAttack
    training:
      {arch: wrn-10-1, image_size: 8, epochs: 2, steps: 1, samples: 160, batch_size: 32, optimizer: adam, lr: 0.01,
       seeds: [0], validation_samples: 20, validation_steps: 1}
    models:
      standard:
      at: {seeds: [0, 1]}
      at+fsr:
      awp+fsr:
      wide at:
      substitute: {seeds: [100]}
    samples: 10
    measures:
      PGD-20: &tiny {steps: 3, restarts: 1}
      CW: *tiny
      PGD-20 last: *tiny
      CW last: *tiny
      Black-box PGD-20: &few {steps: 3}
      Black-box CW: *few
      Small FGSM: {eps: 4/255}
      PGD at 4: *few
      CW at 4: *few

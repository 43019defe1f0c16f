name: tiny
title: A tiny study
training: {arch: wrn-10-1, image_size: 8, epochs: 8, shift: 0, store_as: float16, seeds: [0]}
models:
  plain:
measures:
  Clean: {read: attack.clean_accuracy, samples: 10}
tables:
  Accuracy: {dataset: digits, models: [plain], measures: [Clean]}

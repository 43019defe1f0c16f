format: 1
name: release
models:
  - {name: candidate, model: "nets.py:linear", weights: linear.safetensors, mean: 0.25, std: 0.5}
data: {dataset: digits, samples: 40}
threats: {norm: linf, eps: 0.1}
attacks: [sieve, "pgd:steps=5"]
gates:
  - {accuracy: clean, floor: 50%}
  - {accuracy: clean, baseline: baseline.json}
  - {baseline: baseline.json, tolerance: 1%}

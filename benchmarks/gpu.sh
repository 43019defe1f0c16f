#!/usr/bin/env bash
# Every check and timing that needs a GPU, in one go: benchmarks/gpu.sh DATA_ROOT [STEP ...]
# DATA_ROOT holds CIFAR-10, CIFAR-100 and Imagenette, or is where they are downloaded to.
# The steps are tests, train, sieve, reference, pgd, training, transfer, cases and limits; by default all.
set -euo pipefail
cd "$(dirname "$0")/.."
export ROBENCH_DATA=${1:?usage: benchmarks/gpu.sh DATA_ROOT [STEP ...]}
export ROBENCH_HOME=${ROBENCH_HOME:-$PWD/build/gpu-home} PYTHONUNBUFFERED=1
shift
robust=(--model robust-resnet18 --dataset cifar10 --eps 8/255)
compare() { python benchmarks/compare.py "$@" --device cuda; }

for step in ${*:-tests train sieve reference pgd training transfer cases limits}; do
    echo "== $step"
    case $step in
        tests) python -m pytest ;;
        # Target on an H100: at least 48% robust within 5 minutes.
        train) time python -m robench train --arch cifar-resnet18 --dataset cifar10 --recipe quick --name robust-resnet18 --replace ;;
        # Target on an H100: 10,000 images in under 10 s.
        sieve) python -m robench attack "${robust[@]}" --device cuda ;;
        reference) compare sieve "${robust[@]}" --samples 1000 ;;
        pgd) compare pgd "${robust[@]}" --samples 10000 ;;
        training) compare train-large train-pgd --arch cifar-resnet18 --samples 50000 ;;
        transfer) compare transfer --model robust-resnet18,small-cnn --dataset cifar10 --samples 10000 ;;
        cases) compare ;;
        limits) python benchmarks/limits.py --device cuda ;;
        *) echo "unknown step $step" >&2; exit 2 ;;
    esac
done

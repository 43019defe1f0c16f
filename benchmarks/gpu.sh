#!/usr/bin/env bash
# Runs every test and benchmark that needs a GPU: benchmarks/gpu.sh DATA_ROOT [STEP ...]
# DATA_ROOT holds CIFAR-10, CIFAR-100 and Imagenette, or is where they are downloaded to.
# The steps are tests, train, sieve, reference, pgd, training, transfer, cases, limits, papers, studies and imagenette; by default all.
set -euo pipefail
cd "$(dirname "$0")/.."
export ROBENCH_DATA=${1:?usage: benchmarks/gpu.sh DATA_ROOT [STEP ...]}
export ROBENCH_HOME=${ROBENCH_HOME:-$PWD/build/gpu-home} PYTHONUNBUFFERED=1
shift
robust=(--model robust-resnet18 --dataset cifar10 --eps 8/255)
compare() { python benchmarks/compare.py "$@" --device cuda; }

for step in ${*:-tests train sieve reference pgd training transfer cases limits papers studies imagenette}; do
    echo "== $step"
    case $step in
        tests) python -m pytest tests/devices/on_device tests/api/test_attack.py::test_default_device_is_the_gpu_and_gives_the_exact_figure ;;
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
        papers) python benchmarks/papers.py sf-cifar10 sf-imagenette fsr ;;
        studies) for study in sf-cnn fsr; do python -m robench run "$study" --size reduced --report "build/$study"; done ;;
        # The reduced size on Imagenette rather than CIFAR-10, with more epochs since it has fewer images.
        imagenette)
            mkdir -p build
            sed -e 's/^    data: {cifar10: .*/    data: {imagenette: imagenette}/' -e '/^    skip: \[Table 1/d' \
                -e 's/epochs: 3,/epochs: 30,/' -e 's/&source {epochs: 1,/\&source {epochs: 10,/' \
                robench/studies/sf-cnn.yaml > build/imagenette.yaml
            python -m robench run build/imagenette.yaml --size reduced --report build/imagenette ;;
        *) echo "unknown step $step" >&2; exit 2 ;;
    esac
done

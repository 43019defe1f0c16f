# Published checkpoints for league.py. The weights stay in their authors' repositories.
#
# layers: sSpP is a convolution of stride S and padding P, pool is a 2×2 max pool, fc is a linear layer.
# An activation (ReLU unless named) follows every convolution and linear layer but the last.

normalisations:
  - &wong {mean: [0.485, 0.456, 0.406], std: [0.225, 0.225, 0.225]}
  - &eran {mean: [0.4914, 0.4822, 0.4465], std: [0.2023, 0.1994, 0.201]}
  - &sdp {mean: [0.4914, 0.4824, 0.4467], std: [0.2471, 0.2435, 0.2616]}
  - &mnist {mean: [0.1307], std: [0.3081]}

checkpoints:
  # Certified, L∞ 0.3
  - {name: wong-mnist-03, held_out: false, dataset: mnist, linf: [0.2, 0.3], l2: [0.5, 1.0],
     layers: s2p1 s2p1 fc fc, normalisation: null,
     repository: locuslab/convex_adversarial, path: models_scaled/mnist_small_0_3.pth}
  # Certified, L2 36/255
  - {name: wong-cifar-l2, held_out: false, dataset: cifar10, linf: [2/255, 4/255], l2: [36/255, 0.5],
     layers: s2p1 s2p1 fc fc, normalisation: *wong,
     repository: locuslab/convex_adversarial, path: models_scaled_l2/cifar_small_36px.pth}
  # MMR-Universal, for all norms at once
  - {name: mmr-mnist, held_out: false, dataset: mnist, linf: [0.15, 0.2], l2: [1.5, 2.0],
     layers: s2p1 s2p1 fc fc, normalisation: null,
     repository: fra31/mmr-universal, commit: 3eba567,
     path: models/mmr_univ_mnist_gammas_1.0_0.175_lambdas_3.0_12.0.mat}
  # Certified, L∞ 2/255
  - {name: oval-deep, held_out: false, dataset: cifar10, linf: [2/255, 4/255], l2: [0.14, 0.25],
     layers: s2p1 s1p1 s1p1 s2p1 fc fc, normalisation: *wong,
     repository: oval-group/oval-bab, path: models/cifar_deep_kw.pth}
  # Undefended
  - {name: oval-plain, held_out: false, dataset: cifar10, linf: [1/510, 1/255], l2: [0.1, 0.2],
     layers: s2p1 s2p1 fc fc, normalisation: *wong,
     repository: oval-group/oval-bab, path: models/cifar_sgd_8px.pth}
  # PGD, L∞ 0.1
  - {name: salman-mlp-pgd, held_out: false, dataset: mnist, linf: [0.1, 0.15], l2: [1.0, 1.5],
     layers: fc fc fc, normalisation: null,
     repository: Hadisalman/robust-verify-benchmark, path: weights/experiment_1/ADV_MLP_B_0.1.pth}
  # Certified, L∞ 0.3
  - {name: salman-mlp-lp, held_out: false, dataset: mnist, linf: [0.2, 0.3], l2: [0.5, 1.0],
     layers: fc fc fc, normalisation: null,
     repository: Hadisalman/robust-verify-benchmark, path: weights/experiment_1/LPD_MLP_B_0.3.pth}
  # PGD, L∞
  - {name: eran-cifar-pgd, held_out: false, dataset: cifar10, linf: [2/255, 4/255], l2: [0.25, 0.5],
     layers: s2p0 s2p0 fc fc, normalisation: *eran,
     repository: Verified-Intelligence/alpha-beta-CROWN, path: complete_verifier/models/eran/cifar_conv_small_pgd.pth}
  # Undefended
  - {name: eran-mlp, held_out: false, dataset: mnist, linf: [0.03, 0.06], l2: [0.5, 1.0],
     layers: fc fc fc fc fc fc fc fc fc, normalisation: null,
     repository: Verified-Intelligence/alpha-beta-CROWN, path: complete_verifier/models/eran/mnist_9_200_nat.pth}
  # PGD, L∞
  - {name: sdp-pgd-4, held_out: false, dataset: cifar10, linf: [2/255, 4/255], l2: [0.25, 0.5],
     layers: s2p1 s2p1 fc fc, normalisation: *sdp,
     repository: Verified-Intelligence/alpha-beta-CROWN, path: complete_verifier/models/sdp/cifar_cnn_a_adv4.model}
  # The only network without ReLU
  - {name: sigmoid, held_out: false, dataset: cifar10, linf: [2/255, 4/255], l2: [0.25, 0.5],
     layers: s2p0 s2p0 fc fc, normalisation: *eran, activation: sigmoid,
     repository: Verified-Intelligence/alpha-beta-CROWN, path: complete_verifier/models/non_relu/cifar_conv_small_sigmoid.pth}
  # PGD, L∞ 0.3
  - {name: advertorch-lenet, held_out: false, dataset: mnist, linf: [0.3, 0.33], l2: [1.5, 2.0],
     layers: s1p1 pool s1p1 pool fc fc, normalisation: null,
     repository: BorealisAI/advertorch, path: advertorch_examples/trained_models/mnist_lenet5_advtrained.pt}
  # Certified, L∞ 0.1
  - {name: wong-mnist-01, held_out: true, dataset: mnist, linf: [0.1, 0.15], l2: [1.0, 1.5],
     layers: s2p1 s2p1 fc fc, normalisation: null,
     repository: locuslab/convex_adversarial, path: models/mnist.pth}
  # Certified, L∞ 8/255
  - {name: wong-cifar-8, held_out: true, dataset: cifar10, linf: [4/255, 8/255], l2: [0.25, 0.5],
     layers: s2p1 s2p1 fc fc, normalisation: *wong,
     repository: locuslab/convex_adversarial, path: models_scaled/cifar_small_8px.pth}
  # MMR-Universal, for all norms at once
  - {name: mmr-cifar, held_out: true, dataset: cifar10, linf: [2/255, 3/255], l2: [0.25, 0.5],
     layers: s2p1 s2p1 fc fc, normalisation: null,
     repository: fra31/mmr-universal, commit: 3eba567,
     path: models/mmr_univ_cifar10_gammas_6.0_6.0_lmabdas_1.0_6.0.mat}
  # COLT, L∞ 0.1
  - {name: colt-mnist, held_out: true, dataset: mnist, linf: [0.1, 0.22], l2: [1.0, 1.5],
     layers: s2p2 s2p1 fc fc, normalisation: *mnist,
     repository: eth-sri/colt, path: trained_models/mnist_0.1_convmed_flat_2_2_100.pt}
  # Undefended
  - {name: advertorch-mlp, held_out: true, dataset: mnist, linf: [0.05, 0.08], l2: [0.75, 1.25],
     layers: fc fc fc, normalisation: null,
     repository: BorealisAI/advertorch, path: advertorch_examples/trained_models/mlp.pkl}
  # Certified, L∞ 2/255
  - {name: oval-base, held_out: true, dataset: cifar10, linf: [2/255, 4/255], l2: [0.14, 0.25],
     layers: s2p1 s2p1 fc fc, normalisation: *wong,
     repository: oval-group/oval-bab, path: models/cifar_base_kw.pth}
  # PGD, L∞ 0.1
  - {name: salman-deep-pgd, held_out: true, dataset: mnist, linf: [0.1, 0.15], l2: [1.5, 2.0],
     layers: s1p1 s2p1 s1p1 s2p1 fc fc, normalisation: null,
     repository: Hadisalman/robust-verify-benchmark, path: weights/experiment_2/mnist_cnn_deep_2_ADV.pth}
  # PGD, L∞ 0.3
  - {name: madry-tiny, held_out: true, dataset: mnist, linf: [0.3, 0.32], l2: [1.0, 1.5],
     layers: s2p2 s2p2 fc fc, normalisation: null,
     repository: Verified-Intelligence/alpha-beta-CROWN, path: complete_verifier/models/bab_attack/MadryCNN_no_maxpool_tiny.pt}
  # Undefended
  - {name: eran-mnist-plain, held_out: true, dataset: mnist, linf: [0.12, 0.17], l2: [1.25, 1.75],
     layers: s2p0 s2p0 fc fc, normalisation: *mnist,
     repository: Verified-Intelligence/alpha-beta-CROWN, path: complete_verifier/models/eran/mnist_conv_small_nat.pth}
  # Undefended
  - {name: marabou, held_out: true, dataset: cifar10, linf: [1/510, 1/255], l2: [0.1, 0.2],
     layers: s2p0 s2p0 fc fc fc, normalisation: null,
     repository: Verified-Intelligence/alpha-beta-CROWN, path: complete_verifier/models/marabou_cifar10/cifar_marabou_small.pth}
  # PGD, L∞ 2/255
  - {name: sdp-pgd-2, held_out: true, dataset: cifar10, linf: [2/255, 4/255], l2: [0.25, 0.5],
     layers: s2p1 s2p1 fc fc, normalisation: *sdp,
     repository: Verified-Intelligence/alpha-beta-CROWN, path: complete_verifier/models/sdp/cifar_cnn_a_adv.model}
  # Clean and PGD losses mixed, L∞ 2/255
  - {name: sdp-mix, held_out: true, dataset: cifar10, linf: [2/255, 4/255], l2: [0.25, 0.5],
     layers: s2p1 s2p1 fc fc, normalisation: *sdp,
     repository: Verified-Intelligence/alpha-beta-CROWN, path: complete_verifier/models/sdp/cifar_cnn_a_mix.model}

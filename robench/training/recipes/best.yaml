# For the most robustness, whatever the time.
# TRADES with weight perturbation, and on top of it averaged weights, a cosine schedule and a gentle start.
base: trades-awp
schedule: cosine
warmup: 0.025
ema: 0.9995

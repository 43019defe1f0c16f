# The highest robustness, at any training cost.
# TRADES with AWP, plus weight averaging (EMA), a cosine schedule and warm-up.
base: trades-awp
schedule: cosine
warmup: 0.025
ema: 0.9995

# The default of `train`: a small TEAFormer, offline, in about a minute on two CPU cores.
model:
  preset: teaformer-light
  scale: 2
  dim: 32
  depths: [2, 2]
  num_heads: 2
  mlp_ratio: 2
  image_skip: true
data: photos-train
test_data: photos-test
steps: 1200
patch_size: 32
batch_size: 4
lr: 3e-3
warmup_steps: 20
ema: 0.99
checkpoint_every: 100

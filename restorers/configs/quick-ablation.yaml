# The default of `ablate`: a small backbone, offline, in minutes on two CPU cores.
model:
  preset: swinir-light
  scale: 2
  dim: 32
  depths: [2]
  num_heads: 2
  mlp_ratio: 2
  image_skip: true
data: photos-train
test_data: photos-test
steps: 400
patch_size: 32
batch_size: 4
lr: 3e-3
warmup_steps: 20
ema: 0.99
checkpoint_every: 200
log_every: 200
seeds: [0, 1]
rows: [window, sliding, tea]

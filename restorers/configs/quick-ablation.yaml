# Six blocks on super-resolution, offline, in minutes. It shows their cost, but can't rank them.
model:
  preset: swinir-light
  scale: 2
  dim: 32
  depths: [2, 2]
  num_heads: 2
  mlp_ratio: 2
  image_skip: true
data: photos-train
test_data: photos-test
steps: 700
patch_size: 32
batch_size: 4
lr: 3e-3
warmup_steps: 20
ema: 0.99
checkpoint_every: 100
log_every: 50
seeds: [0, 1, 2]
rows: [window, sliding, adaptive, downsampled, tea, channel]

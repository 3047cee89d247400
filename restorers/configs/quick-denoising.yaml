# The default of `ablate`: blocks on denoising, offline, in minutes on two CPU cores.
# One group of layers leaves few convolutions, so that mixing pixels falls to the attention.
model:
  preset: swinir-light
  scale: 1
  in_channels: 1
  dim: 32
  depths: [4]
  num_heads: 2
  mlp_ratio: 2
  image_skip: true
  mean: [0.45]
  img_range: 3
task: denoising
train_sigma: 50
test_sigma: 50
data: photos-train
test_data: photos-test
steps: 700
patch_size: 32  # windows of 16 need 48, at twice the time
batch_size: 4
# With L1, clipping and a higher rate, rounding alone moves a score by up to 0.1 dB.
loss: mse
lr: 3e-3
warmup_steps: 150  # after a short one, some seeds never get beyond a linear filter
ema: 0.99
checkpoint_every: 100
log_every: 100
diagnostics: [equivariance]
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
rows: [window, none, sliding, tea]

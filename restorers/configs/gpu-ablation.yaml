# TEAFormer's ablation in a backbone of 12 layers, for one GPU. Needs DIV2K, Set5 and Urban100.
model:
  preset: swinir-light
  scale: 4
  dim: 64
  depths: [4, 4, 4]
  num_heads: 4
  image_skip: true
data: DIV2K
test_data: [Set5, Urban100]
steps: 24000
patch_size: 64
batch_size: 8
lr: 1.5e-3
warmup_steps: 200
log_every: 1000
latency_size: 192
seeds: [0, 1, 2]
baseline: window
rows:
  window: window
  window-16: {name: window, window_size: 16}
  sliding: sliding
  adaptive: adaptive
  sliding+dsa: {name: tea, adaptive: false}
  tea: tea

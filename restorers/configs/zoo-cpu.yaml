# The blocks at equal MACs, on denoising, in some three CPU core-hours. Needs BSDS200 and Set12.
# `global` and `group` are missing: at these MACs they would be a few channels wide.
extends: quick-denoising
data: BSDS200
test_data: Set12
patch_size: 48
steps: 1200
match: macs
seeds: [0, 1, 2, 3, 4]
rows:
  window: window
  none: none
  conv: conv
  window-16: {name: window, window_size: 16}
  sliding: sliding
  adaptive: adaptive
  sliding+dsa: {name: tea, adaptive: false}
  tea: tea
  downsampled: downsampled
  channel: channel
  linear: linear
  overlapping: overlapping
  rectangle: rectangle
  permuted: permuted
  anchored: anchored
  grid: grid
  category: category
  topk: topk
  window+conv: [window, conv]

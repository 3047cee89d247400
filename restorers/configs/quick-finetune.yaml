# The default of `train --init FILE`: a short, gentle fine-tune of that model, offline.
data: photos-train
test_data: photos-test
steps: 600
patch_size: 32
batch_size: 4
lr: 2e-4
warmup_steps: 20
ema: 0.99
checkpoint_every: 100

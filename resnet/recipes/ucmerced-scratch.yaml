# UC Merced multi-label aerial photographs, from new weights. docs/accuracy.md has the commands and figures.
resnet_size: 50
zero_init_residual: true
image_size: 64
eval_crop: 1

# Aerial pictures have no upright, and their colours tell grass from soil.
crop_min_area: 0.8
flip_vertical: true
quarter_turns: true
rotate: false
color_jitter: false

loss: bce
head_bias: frequency
optimizer: adamw
lr: 0.0007
weight_decay: 0.5
lr_schedule: cosine
global_batch_size: 32
warmup: 2epochs
epochs: 32

test_interval: 8epochs
snapshot: 8epochs
max_to_keep: 2
log_interval: 20

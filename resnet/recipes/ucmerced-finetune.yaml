# UC Merced multi-label aerial photographs, from ImageNet weights. docs/accuracy.md has the commands and figures.
pretrain_ckpt: hf:timm/resnet18.a1_in1k
freeze_stages: 1
image_size: 160
eval_crop: 1

# Aerial pictures have no upright, and their colours tell grass from soil.
crop_min_area: 0.8
flip_vertical: true
quarter_turns: true
rotate: false
color_jitter: false

loss: bce
label_smoothing: 0.02
head_bias: frequency
optimizer: adamw
lr: 0.0015
weight_decay: 0.05
lr_schedule: cosine
global_batch_size: 32
warmup: 1epochs
epochs: 16

test_interval: 4epochs
snapshot: 2epochs
max_to_keep: 2
log_interval: 20

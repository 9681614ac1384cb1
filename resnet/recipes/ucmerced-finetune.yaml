# UC Merced multi-label aerial photographs, from ImageNet weights. docs/accuracy.md has the commands and figures.
pretrain_ckpt: hf:timm/resnet18.a1_in1k
freeze_stages: 1
image_size: 224  # larger than the pictures: small things such as cars then outlast the strides
eval_crop: 1

# Aerial pictures have no upright, and their colours tell grass from soil.
crop_min_area: 0.95
flip_vertical: true
quarter_turns: true
rotate: false
color_jitter: false

loss: bce
head_bias: frequency
optimizer: adamw
lr: 0.0025
weight_decay: 1.0
lr_schedule: cosine
global_batch_size: 32
warmup: 1epochs
epochs: 12

test_interval: 4epochs
snapshot: 2epochs
max_to_keep: 2
log_interval: 20

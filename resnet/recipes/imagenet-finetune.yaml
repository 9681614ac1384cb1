# Fine-tune ML-Images weights on ImageNet: a new softmax head, and a tenfold drop every 30 epochs.
pretrain_ckpt: ???  # give --pretrain_ckpt
restore: true
class_num: 1000
image_size: 224
data_format: NCHW
batch_size: 64
global_batch_size: 256
batch_norm_decay: 0.997

view: crop
random_crop: true
rotate: true
color_jitter: true
crop_min_area: 0.05

loss: softmax
weight_decay: 0.0001
bn_weight_decay: 0.1

max_iter: 600000
lr: 0.1
lr_schedule: staircase
lr_decay_step: 150000
lr_decay_factor: 0.1

snapshot: 5000
log_interval: 100

# ResNet-101 on Tencent ML-Images, with the flags of the original Horovod job (256 nodes, one GPU each).
# 4,400 steps are one epoch at a global batch of 4,096. For that batch on any number of ranks, add
# --global_batch_size=4096; a run with that flag can also resume on another number of ranks.
image_size: 224
class_num: 11166
resnet_size: 101
data_format: NCHW
batch_size: 4
batch_norm_decay: 0.997
batch_norm_epsilon: 1e-5

view: crop
random_crop: true
rotate: true
color_jitter: true

loss: mlimages
mask_thres: 0.7
neg_select: 0.1
weight_decay: 0.0001

max_iter: 440000
lr: 0.08
lr_decay_step: 110000
lr_decay_factor: 0.1
warmup: 35200
lr_warmup: 0.01
lr_warmup_decay_step: 4400
lr_warmup_decay_factor: 1.297

snapshot: 4400
log_interval: 100

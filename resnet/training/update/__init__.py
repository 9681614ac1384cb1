"""What `Trainer.train_step` needs to run fast on a device and across ranks."""

"""From records to batches: order, decoding and augmentation."""

"""`--quantize=int8`: a backbone in 8-bit integers, calibrated on training records and scored on validation's."""

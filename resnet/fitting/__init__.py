"""`resnet fit`: measure the data and the machine, choose settings, and run the trainer once or twice."""

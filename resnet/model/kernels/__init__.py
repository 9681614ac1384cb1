"""Our own CPU kernels for training, in C++: optional, and compiled where they are installed."""

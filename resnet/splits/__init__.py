"""Which pictures belong together, which split they get, and which of them a model has seen."""

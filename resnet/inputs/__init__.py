"""The input pipeline orders, decodes and augments records. Start at `create_loader` in `pipeline.py`."""

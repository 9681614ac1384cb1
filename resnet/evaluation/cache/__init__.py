"""A frozen backbone's features: computed once for each picture, held in memory, and kept in a cache that runs share."""

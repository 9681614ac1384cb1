"""A frozen backbone's features for every record of a data set: computed once, kept in memory and on disk."""

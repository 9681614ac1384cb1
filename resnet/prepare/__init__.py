"""From the files that people have to verified records: download, build, convert and inspect."""

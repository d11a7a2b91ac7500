"""The folder that `wtk export` writes: its manifest, its files and their format."""

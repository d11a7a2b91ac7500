"""A large picture in tiles: their jobs, and the merging of their boxes."""

"""Finding images, decoding them, and fitting them to a canvas."""

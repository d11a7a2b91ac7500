"""`toolkit.frames`: opening a video, counting what it loses, and turning its frames into RGB."""

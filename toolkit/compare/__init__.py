"""`wtk compare`: measure each backend, precision and mode on the same inputs."""

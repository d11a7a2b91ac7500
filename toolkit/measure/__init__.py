"""What all measurements share: sampling, telemetry and inputs."""

"""The one scheduler behind calls, `stream` and `submit`. docs/architecture.md draws its threads."""

"""`wtk doctor`: gather a machine's facts, and try each backend."""

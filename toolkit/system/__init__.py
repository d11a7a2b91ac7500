"""Files, threads and processes. Nothing here is about detection."""

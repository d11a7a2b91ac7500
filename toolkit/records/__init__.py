"""report.json: its schema, its reader, and the statistics in it."""

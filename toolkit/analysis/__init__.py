"""What a report means: the verdict, findings, regressions and cost."""

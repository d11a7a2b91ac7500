"""`wtk soak`: find when throughput falls under load, and what changed then."""

"""What a deployment asks of a model: its batch sizes or traffic, and its budgets."""

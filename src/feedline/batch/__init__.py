"""What flows between steps: columns of values, the samples they belong to, and their random draws."""

"""Datasets as graphs of steps, the planner that fuses those steps, and running one batch."""

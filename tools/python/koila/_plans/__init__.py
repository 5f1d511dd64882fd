"""Computes recorded values inside a budget: finds or compiles their plan, and runs it."""

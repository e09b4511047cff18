"""Carries out a plan: workers, tasks, receipts and the commit. Never prints."""

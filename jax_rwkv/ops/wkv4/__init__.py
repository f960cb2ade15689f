"""The RWKV-4 recurrence."""

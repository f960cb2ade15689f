"""The RWKV-7 recurrence."""

"""The RWKV-6 recurrence, and RWKV-5's, which is the same with a constant decay."""

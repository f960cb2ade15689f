"""What every op promises, tested on every implementation. `cases.OPS` lists the ops."""

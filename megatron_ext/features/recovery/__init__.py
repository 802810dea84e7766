"""What a run needs after an incident: other flags on resuming, rollbacks, and safer saves."""

"""The start-up that training, inference and the checks before queueing share."""

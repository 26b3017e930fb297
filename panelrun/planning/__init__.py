"""What a study will send, cost and take, worked out with no call."""

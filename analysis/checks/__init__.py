"""What `plan` checks in a study's analysis, before any call."""

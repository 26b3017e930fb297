"""The providers' batch APIs, as pure steps."""

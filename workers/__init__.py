"""The workers, which claim calls from Redis, send them, store what comes back and settle the cost."""

"""The agent: it asks schedulers, folders and Prometheus, and tells the service."""

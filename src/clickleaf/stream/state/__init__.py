"""What a stream keeps and publishes."""

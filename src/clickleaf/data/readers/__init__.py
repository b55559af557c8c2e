"""One reader a format. Each yields chunks of a bounded size."""

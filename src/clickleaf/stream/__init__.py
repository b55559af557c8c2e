"""The live loop: join clicks to impressions, guard the stream, learn, publish."""

"""What scores, learns and is stored. Nothing here trains from scratch."""

"""Every option, declared once. Nothing here is slow to import, as `--help` needs it all."""

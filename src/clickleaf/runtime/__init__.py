"""What any part may need: kernels, threads, progress, files and errors."""

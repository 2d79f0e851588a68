"""The FLOPs of a token, the peak of a GPU, and how much of that peak a job reached."""

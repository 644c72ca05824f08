"""A run folder and the small files in it: models, reports and histories."""

"""The jobs and model classes of the categorical family."""

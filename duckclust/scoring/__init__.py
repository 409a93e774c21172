"""Quality and agreement scores for any cluster labels."""

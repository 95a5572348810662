"""The layouts and metadata of individual satellite and airborne data products."""

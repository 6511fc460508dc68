"""Following the time axis through a model, so that a padded row gives what it gives alone."""

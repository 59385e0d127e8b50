"""One file for each setting that `tune` can change."""

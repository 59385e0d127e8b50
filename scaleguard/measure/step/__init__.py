"""Times the phases that look the same under every trainer."""

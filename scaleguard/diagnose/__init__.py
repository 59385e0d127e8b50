"""Stage 4: turn an analysed run into findings and a report."""

"""One set of figures for ClearML, the HTML page and the TensorBoard tab.

They are plain dicts in plotly's schema. Importing plotly would cost rank 0 more than building them all.
"""

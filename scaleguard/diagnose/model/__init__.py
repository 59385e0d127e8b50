"""The model of lost time: excess, stretches, replay, interval, label, words. It knows no rule."""

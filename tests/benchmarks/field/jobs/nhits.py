"""neuralforecast's NHITS on that library's own generated series."""

from launch import EPOCHS, LIGHTNING, WORLD_SIZE
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS
from neuralforecast.utils import generate_series

series = generate_series(20 * 32 * WORLD_SIZE, min_length=150, max_length=200, equal_ends=True)
model = NHITS(h=12, input_size=48, max_steps=20 * EPOCHS, windows_batch_size=128, **LIGHTNING)
NeuralForecast([model], freq="D").fit(series, val_size=12)

"""pytorch-forecasting's Temporal Fusion Transformer on that library's own generated series."""

import lightning
from launch import EPOCHS, FIXED, LIGHTNING, WORLD_SIZE
from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.data.examples import generate_ar_data
from torch.utils.data import DataLoader

lightning.seed_everything(0)
table = generate_ar_data(n_series=5 * WORLD_SIZE, timesteps=87).astype({"series": str})
training = TimeSeriesDataSet(
    table[table.time_idx < 81],
    time_idx="time_idx",
    target="value",
    group_ids=["series"],
    max_encoder_length=12,
    max_prediction_length=6,
    time_varying_unknown_reals=["value"],
    add_relative_time_idx=True,
    add_target_scales=True,
)
validation = TimeSeriesDataSet.from_dataset(training, table, predict=True, stop_randomization=True)
model = TemporalFusionTransformer.from_dataset(training, hidden_size=16, learning_rate=0.01)
searches = WORLD_SIZE > 1 and FIXED != "unused-parameter-search"
strategy = "ddp_find_unused_parameters_true" if searches else "auto"
loader = training.to_dataloader(train=True, batch_size=16)
if FIXED == "input-bound":
    prepared = [training[index] for index in range(len(training))]
    loader = DataLoader(prepared, 16, shuffle=True, drop_last=True, collate_fn=loader.collate_fn)
lightning.Trainer(max_epochs=EPOCHS, gradient_clip_val=0.1, strategy=strategy, **LIGHTNING).fit(
    model,
    loader,
    validation.to_dataloader(train=False, batch_size=32),
)

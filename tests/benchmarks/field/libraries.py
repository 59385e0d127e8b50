"""The jobs, and where an observer can see each one's batches without ScaleGuard's help."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Library:
    script: str  # in jobs/
    # This method gets each training batch once. `samples` takes the same arguments, and counts the batch.
    module: str
    method: str
    samples: Callable[..., int]
    more_modules: tuple[str, ...] = ()  # that the script takes long to import
    # The script has a fix for each of these rules. A warning of theirs is right if the fix bears it out.
    fixes: tuple[str, ...] = ()
    hub_model: str = ""  # that the script loads from Hugging Face
    is_subclassed: bool = False  # The script defines the method, in a subclass of its own.


LIBRARIES = {
    "neuralforecast": Library(
        "nhits.py", "neuralforecast.models", "NHITS.training_step", lambda batch, *_: len(batch["temporal"])
    ),
    "pytorch-forecasting": Library(
        "tft.py",
        "pytorch_forecasting",
        "TemporalFusionTransformer.training_step",
        lambda batch, *_: len(batch[0]["encoder_cont"]),
        fixes=("input-bound", "unused-parameter-search"),
    ),
    "chemprop": Library(
        "molecules.py",
        "chemprop.models",
        "MPNN.training_step",
        lambda batch, *_: len(batch.bmg),
        fixes=("input-bound",),
    ),
    "monai": Library("unet.py", "monai.networks.nets", "UNet.forward", len),
    "torchvision": Library(
        "resnet.py",
        "torchvision.models",
        "ResNet.forward",
        len,
        ("ignite.handlers", "ignite.metrics"),
        ("repeated-order",),
    ),
    "gan": Library(
        "gan.py",
        "lightning",
        "LightningModule.training_step",
        lambda images, _: len(images),
        ("sklearn.datasets",),
        is_subclassed=True,
    ),
    "distilgpt2": Library(
        "gpt2.py",
        "transformers",
        "GPT2LMHeadModel.forward",
        lambda input_ids, **_: len(input_ids),
        ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2"),
        ("unused-parameter-search",),
        "distilbert/distilgpt2",
    ),
    "lightly": Library(
        "simclr.py",
        "pytorch_lightning",
        "LightningModule.training_step",
        lambda batch, _: len(batch[1]),  # The two views of an image are one sample.
        ("lightly.data", "lightly.loss", "lightly.models", "lightly.transforms"),
        is_subclassed=True,
    ),
    "diffusers": Library(
        "diffusion.py",
        "diffusers",
        "UNet2DModel.forward",
        lambda images, _: len(images),
        ("diffusers.models.unets.unet_2d", "diffusers.pipelines.ddpm.pipeline_ddpm", "sklearn.datasets"),
    ),
    "mmengine": Library(
        "mobilenet.py",
        "mmengine.model",
        "BaseModel.forward",
        lambda images, *_, **__: len(images),
        ("mmengine.runner", "torchvision"),
        is_subclassed=True,
    ),
}

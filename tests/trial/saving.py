"""A job that resumes, saves and rotates in every usual way: saving.py WAY AUTHOR [WORLD_SIZE]

It prints a checksum of the files that it finds as it starts. AUTHOR goes into everything that it writes.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path


def snapshot(folder):
    """Everything under `folder` but ScaleGuard's own: each path's mode, content and time, or target."""

    def described(path):
        if path.is_symlink():
            return os.readlink(path)
        status = path.stat()
        return (
            (status.st_mode, path.read_bytes(), status.st_mtime_ns)
            if path.is_file()
            else (status.st_mode, status.st_mtime_ns)
        )

    paths = (path for path in Path(folder).rglob("*") if "scaleguard_logs" not in path.parts)
    return {str(path.relative_to(folder)): described(path) for path in sorted(paths)}


def checksum(folder):
    return hashlib.sha256(repr(snapshot(folder)).encode()).hexdigest()


def network():
    import torch

    class Network(torch.nn.Linear):
        def forward(self, x):
            time.sleep(0.005)
            return {"loss": super().forward(x).square().mean()}

    model = Network(4, 1)
    return model, torch.optim.SGD(model.parameters(), 0.01), [{"x": torch.randn(4)} for _ in range(12)]


def by_hand(author, tools=False):
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file

    model, optimizer, rows = network()
    folder = Path("saved")
    folder.mkdir(exist_ok=True)
    try:
        for step, batch in enumerate(torch.utils.data.DataLoader(rows)):
            model(**batch)["loss"].backward()
            optimizer.step()
            torch.save({"by": author}, folder / "last.pt")
            save_file(model.state_dict(), folder / "model.safetensors", {"by": author})
            dcp.save({"model": model}, checkpoint_id=folder / "sharded")
            with open("history.txt", "a") as file:
                print(author, step, file=file)
            (staged := folder / "staged").mkdir()
            (staged / "state").write_text(author)
            staged.rename(folder / f"step-{time.time_ns()}")
            *old, newest = sorted(folder.glob("step-*"))
            for path in old[:-1]:
                subprocess.run(["rm", "-r", path], check=True) if tools else shutil.rmtree(path)
            (folder / "latest").unlink(missing_ok=True)
            (folder / "latest").symlink_to(newest.name)
    finally:
        torch.save({"by": author}, "final.pt")
        torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save("traced.pt")


def lightning(author):
    import lightning.pytorch as pl
    import torch

    model, optimizer, rows = network()

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return optimizer

    module, last = Module(), Path("saved/last.ckpt")
    module.model = model
    saver = pl.callbacks.ModelCheckpoint("saved", save_last=True, every_n_train_steps=2)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1 if author == "real" else 9, callbacks=[saver])
    trainer.fit(module, torch.utils.data.DataLoader(rows), ckpt_path=last if last.exists() else None)


def ignite(author):
    import torch
    from ignite.engine import Engine, Events
    from ignite.handlers import ModelCheckpoint

    model, optimizer, rows = network()
    engine = Engine(lambda _, batch: (model(**batch)["loss"].backward(), optimizer.step()))
    saver = ModelCheckpoint("saved", n_saved=12 if author == "real" else 1, require_empty=False)
    engine.add_event_handler(Events.ITERATION_COMPLETED, saver, {"model": model})
    engine.run(torch.utils.data.DataLoader(rows))


def transformers(author):
    from transformers import Trainer, TrainingArguments

    model, _, rows = network()
    saving = {"save_steps": 3, "save_total_limit": 2, "max_steps": 12 if author == "real" else 99}
    arguments = TrainingArguments("saved", use_cpu=True, report_to="none", disable_tqdm=True, **saving)
    Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=author != "real")


WAYS = {way.__name__: way for way in (by_hand, lightning, ignite, transformers)}
WAYS["with_tools"] = lambda author: by_hand(author, tools=True)

if __name__ == "__main__":
    print("found", checksum("."), flush=True)
    WAYS[sys.argv[1]](sys.argv[2])

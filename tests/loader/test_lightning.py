"""A Loader as the dataloader of the real Lightning."""

import logging

import pytest
from support import assert_same, reference
from support.loading import as_numpy, augmented

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch")
EPOCHS = 3


def loader():
    """It needs a seed: from a checkpoint between epochs, Lightning calls `set_epoch` and loads no state."""
    return fl.Loader(augmented(14), 4, shuffle=True, seed=0, output="torch", workers=2)


@pytest.fixture
def fit(tmp_path, caplog):
    """Train, and give the batches that were trained and validated on."""
    lightning, torch = reference("lightning.pytorch"), reference("torch")
    caplog.set_level(logging.ERROR, "lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.trained, self.validated = torch.nn.Linear(6, 1), [], []

        def training_step(self, batch, _):
            self.trained.append(as_numpy(batch))
            return self.layer(batch["image"]).mean()

        def validation_step(self, batch, _):
            self.validated += batch["label"].tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def run(train, validates=False, resume=None, saving=None, **more):
        saver = saving and lightning.callbacks.ModelCheckpoint(tmp_path, "{step:02}", save_top_k=-1, **saving)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=EPOCHS,
            callbacks=saver,
            enable_checkpointing=bool(saver),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **more,
        )
        held_out = fl.Loader(augmented(6), 4, output="torch") if validates else None
        trainer.fit(model := Model(), train, held_out, ckpt_path=resume)
        return model

    return run


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize(
    ("saving", "more"),
    [
        ({"every_n_train_steps": 1}, {}),
        ({"every_n_epochs": 1}, {}),
        ({"every_n_epochs": 1}, {"val_check_interval": 2}),
    ],
)
def test_training_goes_on_from_every_checkpoint_with_the_same_batches(fit, tmp_path, validates, saving, more):
    plain = loader()
    expected = [as_numpy(batch) for _ in range(EPOCHS) for batch in plain]
    whole = fit(loader(), validates, saving=saving, **more)
    assert_same(whole.trained, expected)
    assert whole.validated == list(range(6)) * validates * (1 + EPOCHS * (2 if more else 1))
    checkpoints = sorted(tmp_path.glob("*.ckpt"))
    assert len(checkpoints) >= EPOCHS
    for checkpoint in checkpoints[:-1]:
        step = int(checkpoint.stem.removeprefix("step="))
        assert_same(fit(loader(), validates, resume=checkpoint, **more).trained, expected[step:])


def test_ranks_get_no_warning_though_lightning_leaves_epochs_unfinished(fit, recwarn):
    train = fl.Loader(augmented(40), 4, shuffle=True, seed=0, output="torch", rank=0, world_size=2)
    next(iter(train))
    assert len(fit(train, limit_train_batches=2).trained) == 2 * EPOCHS
    assert not [each for each in recwarn if "unfinished" in str(each.message)]

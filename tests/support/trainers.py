"""The known series in each framework, with a checkpoint after each epoch of three steps."""

import torch

import unilog
from support import known
from support.known import TRAIN, VAL, loader


class Trainer:
    """`fit` may go on from the checkpoint of an `epoch`. `test` gives the loss on `data`, of that checkpoint."""

    def __init__(self, folder="saved", crash_at=None, error=MemoryError, **options):
        self.folder = folder
        self.crash_at = crash_at
        self.error = error
        self.run = self.attach(**options)

    def maybe_crash(self, *args, **kwargs):
        if self.run.step == self.crash_at:
            raise self.error


class Lightning(Trainer):
    def attach(self, **options):
        import lightning

        saver = lightning.pytorch.callbacks.ModelCheckpoint(self.folder, "{epoch}", save_top_k=-1)
        crasher = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_start=self.maybe_crash)
        self.trainer = lightning.Trainer(**known.QUIET | {"enable_checkpointing": True, "callbacks": [saver, crasher]})
        self.module = known.lightning_module(lightning.LightningModule)()
        return unilog.attach(self.trainer, **options)

    def fit(self, epochs=2, epoch=None):
        self.trainer.fit_loop.max_epochs = epochs
        path = epoch and f"saved/epoch={epoch - 1}.ckpt"
        self.trainer.fit(self.module, loader(TRAIN), loader(VAL), ckpt_path=path)

    def test(self, data=VAL, epoch=None):
        self.trainer.test(self.module, loader(data), ckpt_path=epoch and f"saved/epoch={epoch - 1}.ckpt", verbose=False)


class Keras(Trainer):
    def attach(self, **options):
        self.model = known.keras_model()
        return unilog.attach(self.model, **options)

    def load(self, epoch):
        if epoch:
            self.model.load_weights(f"saved/{epoch}.keras")

    def fit(self, epochs=2, epoch=None):
        import keras

        self.load(epoch)
        saver = keras.callbacks.ModelCheckpoint(self.folder + "/{epoch}.keras")
        crasher = keras.callbacks.LambdaCallback(on_train_batch_begin=self.maybe_crash)
        known.keras_fit(self.model, epochs=epochs, initial_epoch=epoch or 0, callbacks=[saver, crasher])

    def test(self, data=VAL, epoch=None):
        self.load(epoch)
        self.model.evaluate(*known.keras_data(data), verbose=0)


class HuggingFace(Trainer):
    def attach(self, **options):
        self.trainer = known.hugging_face_trainer(output_dir=self.folder, save_strategy="epoch")
        self.trainer.model.register_forward_pre_hook(lambda model, _: self.maybe_crash() if model.training else None)
        return unilog.attach(self.trainer, **options)

    def fit(self, epochs=2, epoch=None):
        self.trainer.args.num_train_epochs = epochs
        self.trainer.train(epoch and f"saved/checkpoint-{3 * epoch}")

    def test(self, data=VAL, epoch=None):
        if epoch:
            self.trainer._load_from_checkpoint(f"saved/checkpoint-{3 * epoch}")
        self.trainer.predict([{"labels": torch.tensor(value)} for value in data])


class Ignite(Trainer):
    def attach(self, **options):
        from ignite.engine import Events
        from ignite.handlers import Checkpoint, DiskSaver

        model = known.Model()
        optimizer = known.sgd(model)
        self.trainer, evaluator = known.ignite_engines(model, optimizer)
        self.tester = known.ignite_engines(model, optimizer)[1]
        self.parts = {"trainer": self.trainer, "model": model}
        saver = Checkpoint(self.parts, DiskSaver(self.folder, require_empty=False), n_saved=None)
        self.trainer.add_event_handler(Events.EPOCH_COMPLETED, saver)
        self.trainer.add_event_handler(Events.ITERATION_STARTED, self.maybe_crash)
        evaluators = {"val": evaluator, "test": self.tester}
        return unilog.attach(self.trainer, model=model, optimizer=optimizer, evaluator=evaluators, **options)

    def load(self, epoch):
        from ignite.handlers import Checkpoint

        if epoch:
            Checkpoint.load_objects(self.parts, torch.load(f"saved/checkpoint_{3 * epoch}.pt", weights_only=True))

    def fit(self, epochs=2, epoch=None):
        self.load(epoch)
        self.trainer.run(loader(TRAIN), epochs)

    def test(self, data=VAL, epoch=None):
        self.load(epoch)
        self.tester.run(loader(data))


class Accelerate(Trainer):
    def attach(self, **options):
        from accelerate import Accelerator

        self.accelerator = Accelerator(cpu=True)
        model = known.Model()
        self.model, self.optimizer = self.accelerator.prepare(model, known.sgd(model))
        return unilog.attach(self.accelerator, **options)

    def load(self, epoch):
        if epoch:
            self.accelerator.load_state(f"saved/{epoch}")

    def fit(self, epochs=2, epoch=None):
        self.load(epoch)
        for number in range((epoch or 0) + 1, epochs + 1):
            for batch in loader(TRAIN):
                self.maybe_crash()
                self.run.log({"loss": known.update(self.optimizer, self.model(batch))}, weight=len(batch))
            self.accelerator.log({"val_loss": self.model(torch.tensor(VAL))})
            self.run.end_epoch()
            self.accelerator.save_state(f"{self.folder}/{number}")

    def test(self, data=VAL, epoch=None):
        self.load(epoch)
        with self.run.evaluation(), torch.no_grad():
            self.accelerator.log({"test_loss": self.model(torch.tensor(data))})


DRIVEN = [Lightning, Keras, HuggingFace, Ignite]
ALL = [*DRIVEN, Accelerate]

"""SpeechBrain's own resuming in mid-epoch, with and without `patch()`."""

import json

import pytest
from loader_kit import run_script

pytestmark = pytest.mark.imports("speechbrain")

# In a script, since importing SpeechBrain patches torch's iterator for the whole process.
FIT = """
    import json, tempfile, torch, fastloader
    import speechbrain as sb
    from speechbrain.utils.checkpoints import Checkpointer
    from speechbrain.utils.epoch_loop import EpochCounter

    class Preempted(Exception):
        pass

    class Brain(sb.Brain):
        def compute_forward(self, batch, stage):
            if len(self.seen) == self.stops_at:
                raise Preempted
            self.seen.append(batch[:, 0].int().tolist())
            return self.modules.model(batch / 20)

        def compute_objectives(self, predictions, batch, stage):
            return predictions.square().mean()

    def fit(folder, workers, stops_at):
        torch.manual_seed(0)
        model, epochs = torch.nn.Linear(1, 1), EpochCounter(2)
        saver = Checkpointer(folder, {"model": model, "epochs": epochs})
        options = {"device": "cpu", "ckpt_interval_steps": 2, "noprogressbar": True}
        brain = Brain({"model": model}, lambda it: torch.optim.SGD(it, 0.1), {}, options, saver)
        brain.seen, brain.stops_at = [], stops_at
        settings = {"batch_size": 2, "shuffle": True, "num_workers": workers}
        loader = brain.make_dataloader(torch.arange(20.0)[:, None], sb.Stage.TRAIN, **settings)
        try:
            brain.fit(epochs, loader)
        except Preempted:
            pass
        detail = loader.stats().lane_detail if hasattr(loader, "stats") else None
        return brain.seen, model.weight.item(), detail

    results = []
    for prepare in (fastloader.unpatch, fastloader.patch):
        prepare()
        for workers in (0, 2):
            with tempfile.TemporaryDirectory(dir=".") as folder:
                results.append([fit(folder, workers, stops_at) for stops_at in (4, 2, None)])
    print(json.dumps(results))
"""


def test_a_run_that_is_stopped_twice_repeats_no_batch(tmp_path):
    results = json.loads(run_script(tmp_path, FIT, fresh=True).splitlines()[-1])
    for theirs, ours in zip(results[:2], results[2:], strict=True):
        assert [run[:2] for run in ours] == [run[:2] for run in theirs]
        seen = [index for run in ours for batch in run[0] for index in batch]
        assert sorted(seen[:20]) == sorted(seen[20:]) == list(range(20))
        assert ours[-1][2].startswith("speechbrain.dataio.dataloader has replaced torch's")

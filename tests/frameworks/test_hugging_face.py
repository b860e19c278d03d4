"""accelerate and the Hugging Face Trainer under patch()."""

import accelerate
import psutil
import pytest
import torch
import transformers
from accelerate import Accelerator, skip_first_batches
from loader_kit import Calls, StockLoader, own_pid, pids_of

import fastloader

pytestmark = pytest.mark.imports("accelerate", "transformers")


@pytest.fixture(autouse=True)
def unpatched_afterwards():
    yield
    fastloader.unpatch()


def noisy(index):
    return index + torch.rand(2)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(noisy, range(7))


def test_without_the_patch_each_loader_stays_what_it_was():
    accelerator = Accelerator()
    for kind in (fastloader.DataLoader, StockLoader):
        prepared = accelerator.prepare(kind(Calls(own_pid), num_workers=2))
        for each in (prepared, skip_first_batches(prepared, 1)):
            assert type(each.base_dataloader) is kind
        assert (pids_of(prepared) == pids_of(prepared)) == (kind is not StockLoader)
    assert type(StockLoader(range(4))) is StockLoader


class CostlyStream(Stream):
    asked = 0

    def state_dict(self):
        self.asked += 1
        return {"buffer": torch.zeros(1 << 20)}

    def load_state_dict(self, state):
        pass


def test_a_costly_state_is_not_taken_for_each_batch_that_accelerate_notes():
    prepared = Accelerator().prepare(fastloader.DataLoader(dataset := CostlyStream()))
    assert len(list(prepared)) == 7 and dataset.asked <= 4


@pytest.mark.parametrize("dataset", [Calls(noisy), Stream()], ids=["map", "stream"])
def test_prepared_loaders_give_the_same_batches(dataset):
    def epochs():
        torch.manual_seed(0)
        shuffle = isinstance(dataset, Calls)
        prepared = Accelerator().prepare(StockLoader(dataset, 2, shuffle, num_workers=2))
        loaders = [prepared, prepared, skip_first_batches(prepared, 1)]
        kinds = {type(loader.base_dataloader) for loader in loaders}
        return [[batch.tolist() for batch in loader] for loader in loaders], kinds

    expected, _ = epochs()
    fastloader.patch()
    assert epochs() == (expected, {fastloader.DataLoader})


def test_prepared_workers_are_kept():
    earlier = StockLoader(Calls(own_pid), num_workers=2)
    fastloader.patch()
    prepared = Accelerator().prepare(earlier)
    assert pids_of(prepared) == pids_of(prepared) == pids_of(skip_first_batches(prepared, 1))


def test_loaders_of_one_type_have_their_own_stats():
    accelerator, loaders = Accelerator(), []
    for length in (8, 3, 5):
        made = fastloader.DataLoader(Calls(noisy, length), num_workers=1)
        loaders.append(accelerator.prepare(made))
        assert len(list(loaders[-1])) == length
    assert len(list(loaders[0])) == 8
    assert [each.stats().batches for each in loaders] == [16, 3, 5]


@pytest.mark.parametrize("patches", [False, True])
def test_our_arguments_survive_prepare(patches):
    if patches:
        fastloader.patch()
    loader = fastloader.DataLoader(
        range(4), num_workers="auto", worker_mode="thread", max_restarts=2
    )
    prepared = Accelerator().prepare(loader)
    for each in (prepared, skip_first_batches(prepared, 1)):
        assert (each.worker_mode, each.max_restarts) == ("thread", 2)
        assert type(each.num_workers) is type(loader.num_workers)
        assert list(each)[-1] == 3 and each.stats().lane == "thread"


def test_a_prepared_loader_resumes_though_it_reads_ahead():
    fastloader.patch()
    first, second = (Accelerator().prepare(StockLoader(range(9), 2, True)) for _ in range(2))
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    assert [batch.tolist() for batch in second] == [batch.tolist() for batch in batches]


def tokens(index):
    return {"input_ids": torch.randint(0, 20, (6,)), "labels": index % 2}


def train(folder, resume_from=None):
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=20, intermediate_size=8, **sizes)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        num_train_epochs=3,
        eval_strategy="epoch",
        save_steps=5,
        learning_rate=0.01,
        dataloader_num_workers=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    model = transformers.BertForSequenceClassification(config)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=Calls(tokens), eval_dataset=Calls(tokens, 20)
    )
    trainer.train(resume_from)
    return trainer, [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("resumes", [False, True])
def test_the_trainer_reaches_the_same_weights(resumes, tmp_path):
    if resumes and torch.__version__ < "2.6":
        pytest.skip("transformers refuses to load a checkpoint with this torch")
    _, expected = train(tmp_path / "torch")
    checkpoint = str(tmp_path / "torch" / "checkpoint-5") if resumes else None
    if resumes:
        _, expected = train(tmp_path / "torch", checkpoint)
    fastloader.patch()
    before = set(psutil.Process().children(recursive=True))
    trainer, weights = train(tmp_path / "ours", checkpoint)
    assert weights == expected
    loaders = [prepared.base_dataloader for prepared in trainer.accelerator._dataloaders]
    assert {type(loader) for loader in loaders} == {fastloader.DataLoader}
    last = loaders[-1].stats()  # One evaluation took over the workers of the other.
    assert (last.batches, last.worker_starts) == (3, 0)
    # Two pools, each of two workers and the process that forked them.
    pools = 2 + (resumes and accelerate.__version__.startswith("1.3."))  # That has one more.
    assert len(set(psutil.Process().children(recursive=True)) - before) <= 3 * pools

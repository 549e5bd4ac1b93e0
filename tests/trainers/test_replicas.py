"""The processes that hold one replica of a model get the same batches."""

import os

import lightning as L
import pytest
import torch
from accelerate import Accelerator, ParallelismConfig
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
from lightning.pytorch.strategies import ModelParallelStrategy
from support.ranks import on_ranks, write_numbered
from support.tuning import arguments, llama, loss_one_by_one
from transformers import LlamaForCausalLM
from transformers.distributed import DistributedConfig

import streambatch as sb
from streambatch.trainers.lightning import ExactResume
from streambatch.trainers.transformers import Trainer

RECORDS = 20


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_numbered("data", RECORDS)


def stream(**options):
    return sb.BatchStream("data", sb.TokenBudget(128), collate=sb.Collate.causal_lm(0), **options)


def numbers(batches):
    return [number for batch in batches for number in batch["input_ids"][:, 0].tolist()]


def check_two_replicas_of_two(seen):
    assert seen[0] == seen[1] and seen[2] == seen[3]
    assert sorted(seen[0] + seen[2]) == list(range(RECORDS))


def allow_parallelism_on_cpus():
    """Accelerate builds the mesh on CPUs too, but then insists on accelerators."""
    os.environ["ACCELERATE_USE_CPU"] = "true"
    ParallelismConfig._validate_accelerator = lambda *_: None


@pytest.mark.parametrize("kind", ["tp_size", "cp_size"])
def test_accelerate(kind):
    def rank():
        allow_parallelism_on_cpus()
        loader = sb.DataLoader(stream())
        accelerator = Accelerator(
            parallelism_config=ParallelismConfig(dp_replicate_size=1, dp_shard_size=2, **{kind: 2})
        )
        return numbers(accelerator.prepare(loader))

    check_two_replicas_of_two(on_ranks(4, rank))


def test_a_tensor_parallel_llama_in_trainer():
    llama().save_pretrained("model")

    def rank():
        allow_parallelism_on_cpus()
        model = LlamaForCausalLM.from_pretrained("model", distributed_config=DistributedConfig(tp_size=2))
        trainer = Trainer(model, arguments(num_train_epochs=1), train_dataset=stream())
        output = trainer.predict(stream())
        with pytest.raises(ValueError, match="rank=0, world_size=1"):
            trainer.evaluate(stream(rank=trainer.args.process_index, world_size=2))
        assert trainer.train().global_step == len(stream(rank=0, world_size=1))
        return output

    model, records = llama(), sb.Records("data")
    for output in on_ranks(2, rank):
        assert output.metrics["test_loss"] == pytest.approx(loss_one_by_one(model, records).item(), rel=1e-5)
        for logits, record in zip(output.predictions, records, strict=True):
            expected = model(torch.tensor(record["input_ids"])[None]).logits[0]
            assert torch.allclose(torch.tensor(logits[: len(expected)]), expected, atol=1e-4)


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def configure_model(self):
        pass

    def training_step(self, batch):
        self.seen.append(batch)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_lightning():
    def rank():
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        options = {"accelerator": "cpu", "devices": 4, "max_epochs": 1, "enable_checkpointing": False, **quiet}
        L.Trainer(strategy=ModelParallelStrategy(2, 2), **options).fit(module := Module(), sb.DataLoader(stream()))
        trainer = L.Trainer(strategy=ModelParallelStrategy(2, 2), callbacks=ExactResume(), **options)
        with pytest.raises(ValueError, match=f"rank={trainer.global_rank // 2}, world_size=2"):
            trainer.fit(Module(), sb.DataLoader(stream(rank=trainer.global_rank, world_size=4)))
        return numbers(module.seen)

    check_two_replicas_of_two(on_ranks(4, rank))


def test_fabric():
    def rank():
        fabric = L.Fabric(accelerator="cpu", devices=4, strategy=FabricStrategy(lambda model, mesh: model, 2, 2))
        fabric.launch()
        return numbers(fabric.setup_dataloaders(sb.DataLoader(stream())))

    check_two_replicas_of_two(on_ranks(4, rank))

"""Evaluation and prediction with streams give what the model gives for each record alone."""

import numpy as np
import pytest
import torch
from support.ranks import on_ranks, write_numbered
from support.tuning import arguments, in_own_process, llama, loss_one_by_one

import streambatch as sb
from streambatch.trainers.transformers import Trainer

RECORDS = 23
LM = sb.Collate.causal_lm(0)


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return sb.Records(write_numbered(tmp_path / "data", RECORDS))


def check_predictions(output, records, left_out=()):
    model = llama()
    assert len(output.predictions) == len(output.label_ids) == len(records)
    for row, record in zip(output.predictions, records, strict=True):
        ids = torch.tensor(record["input_ids"])
        length = 0 if ids[0] in left_out else len(ids)
        np.testing.assert_allclose(row[:length], model(ids[None]).logits[0, :length].detach(), atol=1e-4)
        assert length or (row == -100).all()
    kept = [record for record in records if record["input_ids"][0] not in left_out]
    assert output.metrics["test_loss"] == pytest.approx(loss_one_by_one(model, kept).item(), rel=1e-5)
    assert output.metrics["test_numbers"] == [record["input_ids"][0] for record in kept]


def numbers(prediction):
    assert len(prediction.predictions) == len(prediction.label_ids) == len(prediction.losses)
    return {"numbers": prediction.inputs[:, 0].tolist()}


def trainer_with(compute_metrics=numbers, **options):
    args = arguments(include_for_metrics=["inputs", "loss"], **options)
    return Trainer(llama(), args, compute_metrics=compute_metrics)


def damaged(record):
    if record["input_ids"][0] in (0, 7, 22):
        raise sb.DataError("damaged")
    return record


@pytest.mark.parametrize("ranks", [1, 3])
def test_predictions_line_up_with_the_records(records, ranks):
    shuffled, two = records[[9, 2, 20, 5, 2, 11, 3]], records[:2]
    cases = [
        (records, sb.TokenBudget(128), {"shuffle": False}, ()),
        (records, sb.Pack(64, rows=2), {}, ()),
        (records, sb.TokenBudget(128), {"collate": sb.Collate.causal_lm(0, mode="concat")}, ()),
        (records, 4, {"collate": lambda records: dict(LM(records))}, ()),
        (records, 1, {"even_steps": False, "transform": damaged, "on_error": "skip"}, (0, 7, 22)),
        (shuffled, 3, {}, ()),
        (two, 1, {"even_steps": False}, ()),
    ]

    def rank():
        trainer = trainer_with()
        streams = [sb.BatchStream(data, size, **({"collate": LM} | options)) for data, size, options, _ in cases]
        return [trainer.predict(stream) for stream in streams], trainer.evaluate(streams[4])

    for outputs, metrics in on_ranks(ranks, rank):
        for output, (data, *_, left_out) in zip(outputs, cases, strict=True):
            check_predictions(output, data, left_out)
        assert metrics["eval_loss"] == outputs[4].metrics["test_loss"]
        assert metrics["eval_numbers"] == outputs[4].metrics["test_numbers"]


def test_metrics_by_batch_and_predictions_in_lists(records):
    def rank():
        seen, results = [], []

        def by_batch(prediction, compute_result):
            seen.extend(numbers(prediction)["numbers"])
            results.append(compute_result)
            return {"numbers": sorted(seen)} if compute_result else None

        stream = sb.BatchStream(records, sb.TokenBudget(128), collate=LM)
        metrics = trainer_with(by_batch, batch_eval_metrics=True).evaluate(stream)
        assert metrics["eval_numbers"] == list(range(RECORDS))
        assert results == [False] * (len(stream) - 1) + [True]

        trainer = trainer_with(None, eval_do_concat_batches=False)
        trainer.preprocess_logits_for_metrics = lambda logits, labels: (logits.argmax(-1), labels)
        for (best, labels), record in zip(trainer.predict(stream).predictions, records, strict=True):
            assert best.shape == labels.shape and labels[0, 1] == record["input_ids"][1]

    on_ranks(2, rank)


def test_streams_without_a_row_for_each_record_are_evaluated_but_not_predicted(records):
    def rank():
        trainer = trainer_with(None)
        for data, size, steps, remedy in [
            (sb.mix([records, records[:5]], [1, 1]), 4, None, "each of its sources"),
            (records, sb.Pack(16, rows=4, oversize="split"), None, "TokenBudget"),
            (records, sb.Pack(64, rows=4, cut=True, eos=1), None, "TokenBudget"),
            (records, 4, 2, "steps="),
        ]:
            stream = sb.BatchStream(data, size, collate=LM, steps=steps)
            assert trainer.evaluate(stream)["eval_loss"] == trainer.evaluate(stream)["eval_loss"]
            with pytest.raises(ValueError, match=remedy):
                trainer.predict(stream)

    in_own_process(rank)


def test_evaluating_the_training_stream_leaves_its_position_alone(records):
    def rank():
        stream = sb.BatchStream(records, 6, collate=LM)
        args = arguments(num_train_epochs=1, eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=2)
        Trainer(llama(), args, None, stream, stream).train()
        trainer = Trainer(llama(), args, None, stream, stream)
        return trainer.train("run/checkpoint-2").global_step, trainer.state.epoch

    assert in_own_process(rank) == (4, 1)

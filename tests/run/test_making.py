"""What a stream settles for its transforms and collate functions: length axes, generators, audio."""

import io
import pickle
import random

import numpy as np
import pytest
import soundfile
import webdataset
from support.samples import plain, with_noise, write

import streambatch as sb
from streambatch.plan import draw


def features(record):
    return {"id": record["id"], "tokens": np.ones((80, len(record["tokens"])), np.float32)}


@pytest.mark.parametrize("options", [{}, {"length": "tokens"}, {"length": "tokens", "buckets": "exact"}])
@pytest.mark.parametrize("collate", [None, lambda records: sb.Collate()(records)])
def test_the_length_axis_is_the_same_in_every_batch(data, lengths, options, collate):
    for rank, size in enumerate([1, 3]):
        shared = {"transform": features, "collate": collate, "rank": rank, "world_size": 2, "even_steps": False}
        for batch in sb.BatchStream(sb.Records(data)[:60], size, **options, **shared):
            assert batch.lengths["tokens"].tolist() == lengths[batch.id.tolist()].tolist()


def test_budgets_and_packing_follow_the_axis_that_a_transform_moves(data):
    for size in (sb.TokenBudget(70), sb.Pack(70)):
        for batch in sb.BatchStream(sb.Records(data)[:30], size, length="tokens", transform=features):
            assert batch.tokens.shape[1] == 80 and batch.mask("tokens").numel() <= 70


def test_length_axis_states_what_a_sample_cannot_show(data):
    def rarely_short(record):
        return {"x": np.ones((80, 5 if record["id"] == 333 else 9))}

    with pytest.raises(ValueError, match=r'record 333 .*\{"length_axis": 1\}'):
        list(sb.BatchStream(data, 50, transform=rarely_short))
    stream = sb.BatchStream(data, 50, transform=rarely_short, collate=sb.Collate(fields={"x": {"length_axis": 1}}))
    assert {length for batch in stream for length in batch.lengths["x"].tolist()} == {5, 9}
    joined = sb.Collate(mode="concat", length_axis=-1)([{"x": np.ones((2, n))} for n in (3, 4)])
    assert joined.x.shape == (2, 7)


def test_the_sample_leaves_global_generators_alone(data):
    def draws(shape):
        random.seed(1)
        stream = sb.BatchStream(data, 200, transform=lambda record: {"x": np.full(shape, random.random())})
        return [batch.x.flatten().tolist() for batch in stream]

    assert draws((1, 1)) == draws(1)


def test_every_repeat_of_a_record_draws_other_numbers(data):
    records = sb.Records(data)
    stream = sb.BatchStream(sb.mix([records[:5], records[5:]], [1, 1]), 50, transform=with_noise)
    assert len({noise for batch in stream for noise in batch.noise.tolist()}) == 400
    (batch,) = sb.BatchStream(records[[3, 3, 3]], 3, transform=with_noise)
    assert len(set(batch.noise.tolist())) == 3
    (batch,) = sb.BatchStream(records[:1], 1, seed=3, transform=with_noise)
    assert batch.noise.item() == np.random.default_rng(draw.derive((3, 0, "record", 0, 0))).random()


def noisy_ids(records, rng):
    return tuple(record["id"] for record in records), rng.random()


def test_a_collate_function_draws_the_same_on_any_topology_and_after_a_resume(data):
    def loader(**options):
        return sb.DataLoader(sb.BatchStream(data, 20, collate=noisy_ids, lanes=2, **options))

    whole = list(alone := loader())
    assert len({noise for _, noise in whole + list(alone)}) == 40
    assert {batch for rank in (0, 1) for batch in loader(rank=rank, world_size=2)} == set(whole)
    batches = iter(before := loader())
    assert [next(batches) for _ in range(7)] == whole[:7]
    (after := loader()).load_state_dict(before.state_dict())
    assert list(after) == whole[7:]


def test_making_a_batch_is_a_task_that_can_be_sent_away(data, monkeypatch):
    stream = sb.BatchStream(data, sb.Pack(32, rows=50, oversize="split"), transform=with_noise)
    wanted, maker = plain(stream), stream.pipeline.assembler.maker
    sent = pickle.dumps(maker)
    monkeypatch.setattr(maker, "make", lambda *given: pickle.loads(sent).make(*pickle.loads(pickle.dumps(given))))
    stream.set_epoch(0)
    assert plain(stream) == wanted


def clips(folder, *layouts):
    """A second of silence for each `(rate, channels)`."""
    with webdataset.TarWriter(str(folder / "clips.tar")) as tar:
        for number, (rate, channels) in enumerate(layouts):
            soundfile.write(file := io.BytesIO(), np.zeros((rate, channels)), rate, format="WAV")
            tar.write({"__key__": str(number), "wav": file.getvalue()})
    return folder


@pytest.mark.parametrize("layouts", [[(800, 1), (1600, 1)], [(800, 1), (800, 2)], [(800, 2), (800, 3)]])
def test_unlike_audio_never_shares_a_tensor(tmp_path, layouts):
    source, message = clips(tmp_path, *layouts), r"record 0 .* record 1 .* sb\.Audio\(rate="
    with pytest.raises(ValueError, match=message):
        sb.BatchStream(source, 2)
    for change in (lambda wav: wav[:400], lambda wav: wav.T, lambda wav: wav * 0.5):
        for name in ("wav", "audio"):
            with pytest.raises(ValueError, match=message):
                list(sb.BatchStream(source, 2, shuffle=False, transform=lambda r, n=name, f=change: {n: f(r["wav"])}))
    assert len(list(sb.BatchStream(source, 1))) == 2 and len(list(sb.BatchStream(source, 2, collate=list))) == 1
    (batch,) = sb.BatchStream(sb.Records(source, decode={"wav": sb.Audio(rate=16_000, mono=True)}), 2)
    assert batch.wav.shape == (2, 16_000)


def test_a_budget_in_seconds_holds_after_a_transform(tmp_path):
    source = clips(tmp_path, (800, 1), (1600, 1))

    def shapes(source, change, name="wav"):
        stream = sb.BatchStream(
            source, sb.TokenBudget(2), length="wav.duration", transform=lambda r: {name: change(r["wav"])}
        )
        return [batch[name].shape for batch in stream]

    assert shapes(source, lambda wav: np.zeros(1600)) == [(2, 1600)]
    for name in ("wav", "audio"):
        with pytest.raises(ValueError, match=r"'wav\.duration' .* 1\.5 long instead of 1"):
            shapes(source, lambda wav: np.zeros(2400), name)
    with pytest.raises(ValueError, match="3 long instead of 1"):
        shapes(sb.Records(source)[:1], lambda wav: np.tile(wav, 3))


def test_what_the_index_shows_cannot_be_batched_is_refused_at_the_start(tmp_path):
    (file := tmp_path / "a.jsonl").write_text(
        '{"n": 0, "s": NaN, "v": [1]}\n{"n": 1, "s": null, "v": [1]}\n{"n": 2, "s": 0.5}\n'
    )
    for name, row in (("s", 1), ("v", 2)):
        records = sb.Records(file, fields=["n", name])
        with pytest.raises(ValueError, match=rf"record {row} .* no value for '{name}'.*np\.isnan"):
            sb.BatchStream(records, 1)
        assert list(sb.BatchStream(records.filter(lambda r, name=name: ~np.isnan(r.length(name))), 3))
        assert list(sb.BatchStream(records.filter(lambda r, row=row: r["n"] != row), 3))
        assert list(sb.BatchStream(records, 3, transform=lambda record: {"n": record["n"]}))
        assert list(sb.BatchStream(records, 3, collate=list))


@pytest.mark.parametrize(
    ("collate", "length", "message"),
    [
        (sb.Collate(pad_value=-1), None, "must be padded, but pad_value=-1 does not fit"),
        (sb.Collate(mode="concat"), None, "cannot be joined along axis 0"),
        (sb.Collate(length_axis=-1), "x", r"pass length=\('x', 1\)"),
        (sb.Collate(length_axis=2), None, "length_axis 2 does not exist"),
    ],
)
def test_options_that_cannot_suit_the_shapes_are_refused_at_the_start(tmp_path, collate, length, message):
    write(tmp_path, ({"x": np.ones((3, n), np.uint8)} for n in (1, 1, 2)))
    with pytest.raises(ValueError, match=message):
        sb.BatchStream(tmp_path, 2, length=length, collate=collate)


def test_files_of_several_extensions_get_advice_that_keeps_them_all(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "images.tar")) as tar:
        for number, extension in enumerate(["jpg", "png"]):
            tar.write({"__key__": str(number), extension: np.zeros((2, 2, 3), np.uint8)})
    with pytest.raises(ValueError, match=r"decode=\{'jpg;png': True\}"):
        sb.BatchStream(tmp_path, 2)
    (batch,) = sb.BatchStream(sb.Records(tmp_path, decode={"jpg;png": True}), 2)
    assert [tuple(images.shape) for images in batch.values()] == [(2, 2, 2, 3)]

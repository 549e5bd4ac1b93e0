"""Runs scripts/train.py, noting each step's records in LOG_FOLDER. Rank 1 kills itself in step KILL_AT."""

import json
import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))

import train

stock = train.Run.train_on


def train_on(run, batch, field):
    if os.environ["RANK"] == "1" and str(run.step + 1) == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    totals = stock(run, batch, field)
    with Path(os.environ["LOG_FOLDER"], os.environ["RANK"]).open("a") as log:
        records = batch.record_ids.tolist()
        if batch.source_names:
            records = list(zip(batch.source_names, records, batch.lengths[field].tolist(), strict=True))
        print(json.dumps([run.step, records]), file=log)
    return totals


train.Run.train_on = train_on
train.main()

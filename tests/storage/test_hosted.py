"""What the Hub, S3 and Google Cloud Storage do beyond serving bytes, on mocks that do the same."""

import gzip
import json
import pickle
import random
import time

import aiohttp
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from support.cloud_mocks import REPOSITORY, AmazonServer, CredentialServer, GoogleServer, HubServer
from support.servers import BUCKET, eventually

import streambatch as sb
from streambatch.storage import Location, pinned

DATA = random.Random(0).randbytes(10_000)


def read_in_ranges(file, count=20):
    futures = [file.fetch(start, start + 10) for start in range(0, 10 * count, 10)]
    assert b"".join(future.result() for future in futures) == DATA[: 10 * count]


@pytest.fixture
def hub(tmp_path):
    for number in range(8):
        Location(tmp_path / f"data/{number}.bin").write(DATA)
    with HubServer(tmp_path) as server:
        yield server


def on_hub(hub, *names, **options):
    return pinned(Location(f"hf://{REPOSITORY}/{name}", {**hub.options, **options}) for name in names)


def test_a_hub_file_is_resolved_once_and_again_when_its_link_expires(hub):
    (file,) = on_hub(hub, "data/0.bin", token="hf_secret")
    read_in_ranges(file)
    assert hub.count("/resolve/") == 1
    hub.expire_links()
    read_in_ranges(file)
    assert hub.count("/resolve/") == 2
    assert {headers["Authorization"] for _, _, headers in hub.requests} == {"Bearer hf_secret"}
    assert {headers["Authorization"] for _, _, headers in hub.downloads.requests} == {None}


def test_a_hub_dataset_stays_at_the_commit_at_which_it_was_opened(hub, tmp_path):
    (folder,) = on_hub(hub, "data")
    hub.push()
    (tmp_path / "data/0.bin").write_bytes(b"pushed")
    (tmp_path / "data/1.bin").unlink()
    folder = pickle.loads(pickle.dumps(folder))
    assert [file.read() for file, _ in folder.files()] == [DATA] * 8
    assert str(folder / "0.bin") == f"hf://{REPOSITORY}/data/0.bin"
    assert on_hub(hub, "data/0.bin")[0].read() == b"pushed"


def test_many_hub_files_of_a_folder_cost_one_listing(hub):
    *files, missing = on_hub(hub, *(f"data/{number}.bin" for number in range(9)))
    assert [file.stat().size for file in files] == [len(DATA)] * 8
    with pytest.raises(FileNotFoundError, match=r"8\.bin"):
        missing.stat()
    assert hub.count("/tree/") == 1 and len(hub.requests) <= 3


@pytest.mark.parametrize("first", [lambda file: file.fetch(0, 10), lambda file: file.fetch()], ids=["read", "listing"])
def test_one_refusal_by_the_hub_pauses_everything_until_the_limit_resets(hub, first, short_pauses):
    files = on_hub(hub, *(f"data/{number}.bin" for number in range(8)))
    hub.use_up_limit(0.9)
    futures = [first(files[0])]
    eventually(lambda: files[0]._store()._paused_until > time.monotonic())
    futures += [file.fetch(0, 10) for file in files]
    assert [future.result()[:10] for future in futures] == [DATA[:10]] * 9
    assert hub.refused == 1


@pytest.fixture
def amazon(tmp_path, short_pauses):
    Location(tmp_path / BUCKET / "file").write(DATA)
    with AmazonServer(tmp_path) as server:
        yield server


@pytest.fixture
def no_keys_in_the_environment(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_a_busy_credential_endpoint_is_ridden_out(amazon, no_keys_in_the_environment, monkeypatch):
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    amazon.token = "fresh"
    with CredentialServer() as endpoint:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", endpoint.url)
        endpoint.script.extend([429] * 7)
        assert Location(f"s3://{BUCKET}/file", amazon.options).read() == DATA


def test_a_rotated_token_is_picked_up_and_an_expired_one_is_refused(
    amazon, no_keys_in_the_environment, monkeypatch, tmp_path
):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    file = Location(f"s3://{BUCKET}/file", amazon.options)
    for amazon.token, action in [("one", file.read), ("two", lambda: read_in_ranges(file)), ("three", file.stat)]:
        keys = f"[default]\naws_access_key_id=a\naws_secret_access_key=s\naws_session_token={amazon.token}\n"
        (tmp_path / "keys").write_text(keys)
        action()
    amazon.token = "four"
    with pytest.raises(PermissionError, match="ExpiredToken"):
        file.read()


def test_a_refusal_by_s3_says_that_the_file_may_be_missing(amazon):
    amazon.may_list = False
    with pytest.raises(PermissionError, match="missing file"):
        Location(f"s3://{BUCKET}/misspelt", amazon.options).read()


def test_a_directory_bucket_is_listed_and_read(amazon, tmp_path):
    bucket = "fast--usw2-az1--x-s3"
    for name in ("data/a-1.tar", "data/a-2.tar", "data/b.tar"):
        Location(tmp_path / bucket / name).write(DATA)
    found = Location(f"s3://{bucket}/data/a-*.tar", amazon.options).glob()
    assert [(file.name, file.read()) for file, _ in found] == [("a-1.tar", DATA), ("a-2.tar", DATA)]
    assert [headers["x-amz-s3session-token"] for _, _, headers in amazon.requests[-2:]] == ["t", "t"]


def test_later_reads_from_s3_pass_botocore_by_and_are_signed_as_it_signs(amazon, tmp_path):
    options = {**amazon.options, "key": "ann", "secret": "hunter2", "requester_pays": True}
    folder, name = Location(f"s3://{BUCKET}", options), "a b+é/%41~.tar"
    Location(tmp_path / BUCKET / name).write(DATA)
    read_in_ranges(folder / "file", 1)
    folder._store()._get_by_botocore = None
    read_in_ranges(folder / name, 1)
    _, target, headers = amazon.requests[-1]
    assert headers["x-amz-request-payer"] == "requester"
    signed = headers["Authorization"].partition("SignedHeaders=")[2].partition(",")[0].split(";")
    request = AWSRequest("GET", amazon.url + target, {name: headers[name] for name in signed})
    request.context["timestamp"] = headers["X-Amz-Date"]
    signer = S3SigV4Auth(Credentials("ann", "hunter2"), "s3", "us-east-1")
    expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    assert headers["Authorization"].endswith(f"Signature={expected}")


def test_a_cancelled_read_from_s3_closes_its_reply(amazon, monkeypatch):
    file, replies, start = Location(f"s3://{BUCKET}/file", amazon.options), [], aiohttp.ClientResponse.start
    read_in_ranges(file, 1)
    monkeypatch.setattr(aiohttp.ClientResponse, "start", lambda reply, on: replies.append(reply) or start(reply, on))
    amazon.script.append("stall")
    coming = file.fetch(0, 10)
    eventually(lambda: replies and amazon.in_flight)
    coming.cancel()
    amazon.wait_until_idle()
    read_in_ranges(file, 1)
    assert replies[0].closed


def test_all_reads_from_s3_go_through_the_proxy_with_its_login(amazon, web):
    proxies = {"http": amazon.url.replace("//", "//ann:word@")}
    file = Location(f"s3://{BUCKET}/file", {"endpoint_url": web.url, "config_kwargs": {"proxies": proxies}})
    assert [file.read(start, 9) for start in range(4)] == [DATA[start:9] for start in range(4)]
    sent = {(target, headers["Proxy-Authorization"]) for _, target, headers in amazon.requests}
    assert sent == {(f"{web.url}/{BUCKET}/file", "Basic YW5uOndvcmQ=")} and not web.requests


def test_all_reads_from_s3_check_the_certificate(tmp_path):
    Location(tmp_path / BUCKET / "file").write(DATA)
    with AmazonServer(tmp_path, headers={"Connection": "close"}) as server:
        server.use_new_certificate(tmp_path / "trusted.pem")
        options = {**server.options, "client_kwargs": {"verify": str(tmp_path / "trusted.pem")}}
        file = Location(f"s3://{BUCKET}/file", options)
        assert file.read() == file.read() == DATA
        server.use_new_certificate(tmp_path / "unknown.pem")
        with pytest.raises(sb.StorageError, match="CERTIFICATE_VERIFY_FAILED"):
            file.read()


@pytest.mark.parametrize(("seconds", "signatures"), [(600, 1), (-1, 3)])
def test_a_signature_serves_all_ranges_of_a_file_until_it_is_old(amazon, monkeypatch, seconds, signatures):
    monkeypatch.setattr("streambatch.storage.s3._SIGNATURE_SECONDS", seconds)
    file, signed, add_auth = Location(f"s3://{BUCKET}/file", amazon.options), [], S3SigV4Auth.add_auth
    file.read()
    monkeypatch.setattr(S3SigV4Auth, "add_auth", lambda *arguments: signed.append(add_auth(*arguments)))
    assert [file.read(start, 9) for start in range(3)] == [DATA[start:9] for start in range(3)]
    assert len(signed) == signatures


def test_a_kept_signature_is_dropped_with_the_keys_that_made_it(
    amazon, no_keys_in_the_environment, monkeypatch, tmp_path, short_pauses
):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    (tmp_path / "keys").write_text("[default]\naws_access_key_id=old\naws_secret_access_key=s\n")
    file = Location(f"s3://{BUCKET}/file", amazon.options)
    assert file.read() == file.read() == DATA
    (tmp_path / "keys").write_text("[default]\naws_access_key_id=new\naws_secret_access_key=s\n")
    amazon.script.append(403)
    assert file.read() == DATA and "Credential=new/" in amazon.requests[-1][2]["Authorization"]


@pytest.mark.parametrize("scheme", ["gs", "http"])
def test_an_object_that_google_would_unpack_comes_as_it_is_stored(tmp_path, scheme, monkeypatch, short_pauses):
    if scheme == "gs":
        pytest.importorskip("gcsfs")
    stored = gzip.compress(DATA * 2)
    (tmp_path / "file.encoded").write_bytes(stored)
    with GoogleServer(tmp_path) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        folder = Location(f"gs://{BUCKET}", server.options) if scheme == "gs" else Location(server.url)
        file = folder / "file.encoded"
        assert (file.read(9, 99), file.stat().size, file.read()) == (stored[9:99], len(stored), stored)


def ids_of(records):
    return sorted(number for batch in sb.BatchStream(records, 8) for number in batch["id"].tolist())


def test_an_epoch_from_the_hub_costs_a_request_per_file_and_outlasts_a_push(hub, tmp_path):
    for number in range(4):
        lines = (json.dumps({"id": 10 * number + line}) for line in range(10))
        (tmp_path / f"data/{number}.jsonl").write_text("\n".join(lines))
    records = sb.Records(f"hf://{REPOSITORY}/data/{{0..3}}.jsonl", storage_options=hub.options)
    hub.push()
    (tmp_path / "data/0.jsonl").write_text("{}")
    assert ids_of(records) == list(range(40))
    assert (hub.count("/tree/"), hub.count("/resolve/")) == (1, 4)


def test_a_file_opens_from_a_bucket_that_may_not_be_listed(amazon, tmp_path):
    amazon.may_list = False
    (tmp_path / BUCKET / "records").write_text('{"id": 1}\n{"id": 2}\n')
    assert ids_of(sb.Records(f"s3://{BUCKET}/records", storage_options=amazon.options)) == [1, 2]

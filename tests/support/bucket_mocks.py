"""S3, Google Cloud Storage and Azure in memory, strict where the emulators are lenient.

From the services' documentation:
- All three refuse a body that does not match its Content-MD5.
- S3 answers an expired token with 400, Google with 401 and Azure with 403.
- MinIO lists open uploads only for a whole key. This S3 does the same.
- On Google, replacing an object takes the right to delete, and deleting an absent one is a 404.
- Azure discards a blob's uncommitted blocks when the blob is deleted, written or committed.
"""

import hashlib
import itertools
import json
import re
import threading
from base64 import b64encode
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from support import servers

BUCKET = servers.BUCKET
_PATH = rf"(?:/account)?/{BUCKET}/?(.*)"
_DATE = "Thu, 01 Jan 2026 00:00:00 GMT"


class Stored(NamedTuple):
    data: bytes
    version: int
    blocks: dict[str, bytes]  # on Azure, the committed ones


class Bucket:
    def __init__(self):
        self.objects = {}
        self.parts = {}  # by key and upload id; Azure has no ids
        self.rights = {"write", "delete"}
        self.token = "first"  # the one credential that is valid now
        self.lock = threading.Lock()
        self.numbers = itertools.count(1)

    def store(self, key, data, blocks=()):
        self.objects[key] = Stored(data, next(self.numbers), dict(blocks))

    def contents(self, prefix):
        found = [(key, item.data) for key, item in self.objects.items() if key.startswith(prefix)]
        return {key.removeprefix(prefix): data for key, data in found}


class RefusalError(Exception):
    """A status and an error code."""


def _xml(tag, *children, **fields):
    inner = "".join(f"<{k}>{escape(str(value))}</{k}>" for k, value in fields.items())
    return f"<{tag}>{inner}{''.join(children)}</{tag}>"


class _Service(servers.Handler):
    """The server's `before` sees each request, and may change its `body` as a bad proxy would.

    It may also return a status to answer with, or "cut" for half an answer.
    """

    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        virtual = self.headers["Host"].startswith(f"{BUCKET}.")
        place = re.fullmatch("/(.*)" if virtual else _PATH, unquote(url.path))
        self.key = place[1] if place else ""
        self.bucket = self.server.bucket
        self.server.requests.append((self.command, self.key, self.query))
        fault = self.server.before(self)
        try:
            if isinstance(fault, int):
                raise RefusalError(fault, "Injected")
            if not place and url.path != "/token":
                raise RefusalError(404, "NoSuchBucket")
            with self.bucket.lock:
                status, text, headers = self.serve()
        except RefusalError as refusal:
            status, code = refusal.args
            text = _xml("Error", Code=code, Message=code)
            headers = {"x-ms-error-code": code}
        body = text.encode() if isinstance(text, str) else text
        headers = {"Content-Length": len(body), "Content-Type": "application/xml"} | headers
        self.close_connection = fault == "cut"
        self.answer(status, body[: len(body) // 2] if fault == "cut" else body, headers)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond  # noqa: N815

    def require(self, right):
        if right not in self.bucket.rights:
            raise RefusalError(403, "AccessDenied")

    def verify_body(self, code):
        md5 = b64encode(hashlib.md5(self.body).digest()).decode()
        if self.headers.get("Content-MD5", md5) != md5:
            raise RefusalError(400, code)

    def described(self):
        version = self.bucket.objects[self.key].version
        return {"ETag": f'"{version}"', "Last-Modified": _DATE, "x-goog-generation": version}

    def read(self):
        if self.key not in self.bucket.objects:
            raise RefusalError(404, "NoSuchKey")
        data = self.bucket.objects[self.key].data
        if "Range" not in self.headers:
            return 200, data, self.described()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        place = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return 206, data[first : last + 1], self.described() | place

    def write(self):
        now = self.bucket.objects[self.key].version if self.key in self.bucket.objects else 0
        expected = "0" if self.headers["If-None-Match"] else self.headers["If-Match"]
        expected = expected or self.headers["x-goog-if-generation-match"]
        if expected and expected.strip('"') != str(now):
            raise RefusalError(412, "PreconditionFailed")
        self.bucket.store(self.key, self.body)

    def listed(self):
        """The objects and the folders that a listing asks for."""
        prefix = self.query.get("prefix", "")
        keys = sorted(key for key in self.bucket.objects if key.startswith(prefix))
        deep = [key for key in keys if "delimiter" in self.query and "/" in key[len(prefix) :]]
        folders = sorted({key[: key.index("/", len(prefix)) + 1] for key in deep})
        return {key: self.bucket.objects[key] for key in keys if key not in deep}, folders


class S3(_Service):
    def authenticate(self):
        if self.headers["X-Amz-Security-Token"] != self.bucket.token:
            raise RefusalError(400, "ExpiredToken")

    def serve(self):
        self.authenticate()
        if self.command in ("PUT", "POST"):
            self.require("write")
            self.verify_body("BadDigest")
        if not self.key:
            return 200, self.list_uploads() if "uploads" in self.query else self.list_objects(), {}
        if "uploads" in self.query:
            upload = f"upload{next(self.bucket.numbers)}"
            self.bucket.parts[self.key, upload] = {}
            return 200, _xml("InitiateMultipartUploadResult", UploadId=upload), {}
        if "uploadId" in self.query:
            return self.serve_upload((self.key, self.query["uploadId"]))
        if self.command == "DELETE":
            self.require("delete")
            self.bucket.objects.pop(self.key, None)
            return 204, b"", {}
        if self.command == "PUT":
            self.write()
            return 200, b"", self.described()
        return self.read()

    def serve_upload(self, upload):
        if (parts := self.bucket.parts.get(upload)) is None:
            raise RefusalError(404, "NoSuchUpload")
        if self.command == "GET":
            return 200, _xml("ListPartsResult", *(_xml("Part", ETag=tag) for tag in parts)), {}
        if self.command == "PUT":
            tag = f'"{self.query["partNumber"]}-{hashlib.md5(self.body).hexdigest()}"'
            parts[tag] = self.body
            return 200, b"", {"ETag": tag}
        if self.command == "POST":
            tags = [tag.text for tag in ElementTree.fromstring(self.body).iterfind(".//{*}ETag")]
            if not parts.keys() >= set(tags):
                raise RefusalError(400, "InvalidPart")
            self.bucket.store(self.key, b"".join(parts[tag] for tag in tags))
        del self.bucket.parts[upload]
        return 200, _xml("CompleteMultipartUploadResult", Key=self.key), {}

    def list_uploads(self):
        found = [pair for pair in self.bucket.parts if pair[0] == self.query["prefix"]]
        uploads = (_xml("Upload", Key=key, UploadId=upload) for key, upload in found)
        return _xml("ListMultipartUploadsResult", *uploads)

    def list_objects(self):
        objects, folders = self.listed()
        when = {"LastModified": "2026-01-01T00:00:00Z"}
        return _xml(
            "ListBucketResult",
            *(
                _xml("Contents", Key=key, Size=len(item.data), ETag=f'"{item.version}"', **when)
                for key, item in objects.items()
            ),
            *(_xml("CommonPrefixes", Prefix=folder) for folder in folders),
        )


class Google(S3):
    def authenticate(self):
        if self.headers["Authorization"] != f"Bearer {self.bucket.token}":
            raise RefusalError(401, "AuthenticationRequired")

    def serve(self):
        if self.path == "/token":
            grant = {"access_token": self.server.granted, "expires_in": 3600}
            return 200, json.dumps(grant), {}
        exists = self.key in self.bucket.objects
        if exists and self.command in ("PUT", "POST"):
            self.require("delete")
        answer = super().serve()
        if self.command == "DELETE" and not self.query and not exists:
            raise RefusalError(404, "NoSuchKey")
        return answer


class Azure(_Service):
    def serve(self):
        if self.query.get("sig") != self.bucket.token:
            raise RefusalError(403, "AuthenticationFailed")
        kind, blob = self.query.get("comp"), self.bucket.objects.get(self.key)
        committed = blob.blocks if blob else {}
        uncommitted = self.bucket.parts.get((self.key, ""), {})
        if self.command == "PUT":
            self.require("write")
            self.verify_body("Md5Mismatch")
        match self.command, kind:
            case "GET", "list":
                return 200, self.list_blobs(), {}
            case "GET", "blocklist" if blob or uncommitted:
                return 200, self.list_blocks(committed, uncommitted), {}
            case "PUT", "block":
                self.bucket.parts[self.key, ""] = uncommitted | {self.query["blockid"]: self.body}
                return 201, b"", {}
            case "PUT", "blocklist":
                self.commit(committed | uncommitted)
            case "PUT", None:
                self.write()
            case "DELETE", None:
                self.require("delete")
                if not self.bucket.objects.pop(self.key, None) and not uncommitted:
                    raise RefusalError(404, "BlobNotFound")
            case _:
                return self.read()
        self.bucket.parts.pop((self.key, ""), None)
        return (202, b"", {}) if self.command == "DELETE" else (201, b"", self.described())

    def commit(self, blocks):
        names = [block.text for block in ElementTree.fromstring(self.body).iterfind("Latest")]
        if not blocks.keys() >= set(names):
            raise RefusalError(400, "InvalidBlockList")
        kept = {name: blocks[name] for name in names}
        self.bucket.store(self.key, b"".join(kept.values()), kept)

    def list_blocks(self, committed, uncommitted):
        def each(blocks):
            return (_xml("Block", Name=name, Size=len(data)) for name, data in blocks.items())

        return _xml(
            "BlockList",
            _xml("CommittedBlocks", *each(committed)),
            _xml("UncommittedBlocks", *each(uncommitted)),
        )

    def list_blobs(self):
        def properties(item):
            fields = {"Content-Length": len(item.data), "Content-Type": "", "Last-Modified": _DATE}
            return _xml("Properties", Etag=item.version, **fields)

        objects, folders = self.listed()
        blobs = (_xml("Blob", properties(item), Name=key) for key, item in objects.items())
        inner = (_xml("BlobPrefix", Name=folder) for folder in folders)
        prefix = self.query.get("prefix", "")
        return _xml("EnumerationResults", _xml("Blobs", *blobs, *inner), Prefix=prefix)


HANDLERS = {"s3": S3, "gs": Google, "az": Azure}


def serving(scheme, **options):
    return servers.serving(
        HANDLERS[scheme], bucket=Bucket(), before=lambda request: None, granted="first", **options
    )
